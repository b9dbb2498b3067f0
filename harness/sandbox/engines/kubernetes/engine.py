"""The Kubernetes engine: finds, lists and removes the pods that are sandboxes."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from http import HTTPStatus
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pydantic import JsonValue

from harness.errors import UsageError
from harness.sandbox.engine import (
    ID_LABEL,
    NAME_PREFIX,
    EngineCapabilities,
    Instance,
    OnProgress,
    SandboxInfo,
)
from harness.sandbox.engines.kubernetes import status
from harness.sandbox.engines.kubernetes.manifest import GROUP_LABEL, LABELS_ANNOTATION, PROBE_LABEL, SANDBOX
from harness.sandbox.engines.kubernetes.options import KubernetesOptions
from harness.sandbox.spec import SandboxSpec

if TYPE_CHECKING:
    from harness.images import Image
    from harness.sandbox.engines.kubernetes.api import KubernetesApi
    from harness.sandbox.groups.description import Group, Service


class KubernetesEngine:
    """The `Engine` named "kubernetes"."""

    capabilities = EngineCapabilities(companions=True)
    snapshots = None

    def __init__(self, options: Mapping[str, JsonValue]) -> None:
        if not find_spec("aiohttp"):
            raise UsageError("The Kubernetes engine needs an extra: pip install 'farhand[kubernetes]'.")
        from harness.sandbox.engines.kubernetes import api

        self._options = KubernetesOptions(**options)
        self._api: KubernetesApi = api.KubernetesApi(self._options)

    def instance(self, sandbox_id: str, spec: SandboxSpec) -> Instance:
        from harness.sandbox.engines.kubernetes.pod import Pod

        return Pod(self._api, sandbox_id, spec, self._options.for_spec(spec))

    async def service_image(self, service: "Service", progress: OnProgress | None) -> "Image":
        from harness.sandbox.engines.kubernetes.service_image import service_image

        return await service_image(service, self._options.for_spec(service.spec), progress)

    async def build_image(self, spec: SandboxSpec, **request: Any) -> "Image":
        """Build a Dockerfile here, and push it for the nodes. Raises UsageError with no `build_registry`."""
        from harness.sandbox.engines.kubernetes.service_image import build_and_push

        options = self._options.for_spec(spec)
        if not options.build_registry:
            what = request.get("dockerfile") or "a Dockerfile"
            raise UsageError(
                f"A cluster cannot build {what}. Set the engine option "
                "build_registry, to build it here and push it there. Or push it yourself, and name the image."
            )
        return await build_and_push(options.build_registry, options.architecture, **request)

    async def make_group(
        self, group: "Group", ids: Mapping[str, str], progress: OnProgress | None
    ) -> Mapping[str, Instance]:
        from harness.sandbox.engines.kubernetes.group import ClusterGroup
        from harness.sandbox.engines.kubernetes.layout import ClusterLayout

        return await ClusterGroup(self._api, ClusterLayout(group, ids), self._options).make(progress)

    async def list(self) -> list[SandboxInfo]:
        pods = await self._api.items("pods", labelSelector=ID_LABEL)
        return [_info(pod) for pod in pods if _is_sandbox(pod) and not _is_companion(pod)]

    async def remove(self, sandbox_id: str, *, force: bool = True) -> bool:
        path = f"pods/{NAME_PREFIX}{sandbox_id}"
        pod = await self._api.get(path)
        is_there = pod is not None and _is_sandbox(pod)
        if pod and is_there and not force and self._may_be_wanted(_info(pod)):
            return False
        # A group that is half made, or whose main pod is gone, still has its anchor.
        if not pod or pod["metadata"].get("labels", {}).get(GROUP_LABEL) == sandbox_id:
            await self._remove_anchor(sandbox_id)
        if is_there:
            await self._api.delete(path)
        return is_there

    async def _remove_anchor(self, group_id: str) -> None:
        """Delete a group's Job, and so all that it owns. Whoever may not has made no group."""
        from harness.sandbox.engines.kubernetes.api import RefusedError

        try:
            # Unasked, the API would leave a Job's dependents behind.
            await self._api.delete(f"jobs/{NAME_PREFIX}{group_id}", propagationPolicy="Background")
        except RefusedError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise

    async def sweep(self) -> None:
        for pod in await self._api.items("pods", labelSelector=PROBE_LABEL):
            if status.has_finished(pod):
                await self._api.delete(f"pods/{pod['metadata']['name']}")

    def _may_be_wanted(self, info: SandboxInfo) -> bool:
        """Whether a pod runs, or its host may still be waiting for a node or a pull."""
        age = (datetime.now(UTC) - info.created).total_seconds()
        return info.state == "running" or (info.state == "starting" and age < self._options.start_timeout)


def _is_sandbox(pod: dict[str, Any]) -> bool:
    """Whether a pod is a live sandbox. Its name is checked, since `kubectl debug` copies labels."""
    metadata = pod["metadata"]
    is_own = metadata["name"] == NAME_PREFIX + metadata.get("labels", {}).get(ID_LABEL, "")
    return is_own and not status.is_being_deleted(pod)


def _is_companion(pod: dict[str, Any]) -> bool:
    labels = pod["metadata"]["labels"]
    return labels.get(GROUP_LABEL) not in (None, labels[ID_LABEL])


def _info(pod: dict[str, Any]) -> SandboxInfo:
    metadata = pod["metadata"]
    has_stopped = status.has_finished(pod) or status.fatal_exit(pod, SANDBOX)
    return SandboxInfo(
        id=metadata["labels"][ID_LABEL],
        engine="kubernetes",
        image=next(found["image"] for found in pod["spec"]["containers"] if found["name"] == SANDBOX),
        state="stopped" if has_stopped else "running" if status.is_running(pod, SANDBOX) else "starting",
        created=datetime.fromisoformat(metadata["creationTimestamp"]),
        labels=json.loads(metadata.get("annotations", {}).get(LABELS_ANNOTATION, "{}")),
    )
