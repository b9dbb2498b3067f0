"""Starts a group's anchor: a Job that owns all its other objects, and finishes when its lease ends.

The cluster collects what a deleted owner leaves, but a pod that stops is not deleted. A finished Job is.
"""

import asyncio
from http import HTTPStatus

from harness.concurrency import to_completion
from harness.sandbox.engines.kubernetes.api import KubernetesApi, Object, RefusedError
from harness.sandbox.engines.kubernetes.layout import ClusterLayout
from harness.sandbox.engines.kubernetes.manifest import ANCHOR, ANCHOR_LABEL, GROUP_LABEL, anchor_pod
from harness.sandbox.engines.kubernetes.options import KubernetesOptions
from harness.sandbox.engines.kubernetes.startup import PodStartup, events
from harness.sandbox.engines.kubernetes.status import newest_failure

_LINGER_SECONDS = 5
"""How long an ended group stays, so that a host can still read why its main pod stopped."""


class AnchorStartup(PodStartup):
    """The start of the anchor's pod, which the cluster creates and names after `create_job`."""

    def __init__(self, api: KubernetesApi, options: KubernetesOptions, layout: ClusterLayout) -> None:
        main = layout.group.services[layout.group.main]
        ids = [layout.id, *(each for each in layout.ids.values() if each != layout.id)]
        super().__init__(api, options, anchor_pod(f"{layout.name}-anchor", ids, main.spec, options), ANCHOR)
        self._layout = layout

    async def create_job(self, fallback: Object) -> Object:
        """Create the Job, and return an owner reference to it.

        Args:
            fallback: The resources to ask for if a LimitRange or a quota refuses so small a pod.
        """
        try:
            await self._api.create("pods", self._manifest, dryRun="All")
        except RefusedError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            if "exceeded quota" not in error.reason:
                self._manifest["spec"]["containers"][0]["resources"] = fallback
        metadata = {key: value for key, value in self._manifest["metadata"].items() if key != "name"}
        job = {
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": self._layout.name, "labels": {GROUP_LABEL: self._layout.id}},
            "spec": {
                "backoffLimit": 0,
                "activeDeadlineSeconds": self._options.deadline,
                "ttlSecondsAfterFinished": _LINGER_SECONDS,
                "template": {"metadata": metadata, "spec": self._manifest["spec"]},
            },
        }
        made = (await to_completion(self._api.ensure("jobs", job)))["metadata"]
        return {"apiVersion": "batch/v1", "kind": "Job", "name": made["name"], "uid": made["uid"]}

    async def _create(self) -> None:
        pause = 0.05
        while not (pods := await self._api.items("pods", labelSelector=f"{ANCHOR_LABEL}={self._layout.id}")):
            await asyncio.sleep(pause := min(pause * 2, 2))
            if pause > 1:
                # The main pod has the same name.
                told = await events(self._api, self._layout.name, kind="Job")
                failure = newest_failure(told, ["FailedCreate"])
                self._note_obstacle(
                    failure, "A group needs room for one small pod more than it has services."
                )
        self._name = pods[0]["metadata"]["name"]
