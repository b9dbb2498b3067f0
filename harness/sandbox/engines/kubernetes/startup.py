"""Creates a pod and waits until it runs, or until the first sign that it will not."""

import asyncio
import math
import time
from contextlib import aclosing
from http import HTTPStatus

from harness.concurrency import to_completion
from harness.errors import advice
from harness.images import ImageError
from harness.sandbox.engines.kubernetes import status
from harness.sandbox.engines.kubernetes.api import KubernetesApi, Object, RefusedError
from harness.sandbox.engines.kubernetes.options import KubernetesOptions
from harness.sandbox.errors import StartError

_FIRST_WATCH_SECONDS = 8
_LONGEST_WATCH_SECONDS = 45
_NO_ROOM_ADVICE = "Ask for less, or raise the engine option schedule_timeout to wait for room."


class PodEndedError(StartError):
    """A pod ended before it ran. `exit` says how, if a container stopped."""

    def __init__(self, reason: str, exit: status.ContainerExit | None = None) -> None:
        super().__init__(f"The sandbox did not start: {reason}.")
        self.exit = exit


async def events(api: KubernetesApi, name: str, kind: str = "Pod") -> list[Object]:
    """List the cluster's events about the object with this name."""
    return await api.items("events", fieldSelector=f"involvedObject.kind={kind},involvedObject.name={name}")


class PodStartup:
    """The start of one pod, whose container `main` is waited for."""

    def __init__(self, api: KubernetesApi, options: KubernetesOptions, manifest: Object, main: str) -> None:
        self._api = api
        self._options = options
        self._manifest = manifest
        self._name = manifest["metadata"]["name"]
        self._main = main
        self._obstacle: str | None = None
        self._obstructed_since = 0.0

    async def run(self) -> Object:
        """Create the pod and return it once it runs. After an error, the caller deletes it."""
        try:
            async with asyncio.timeout(self._options.start_timeout):
                await self._create()
                return await self._wait()
        except TimeoutError:
            raise StartError(
                f"The pod {self._name} did not start in {self._options.start_timeout:g} seconds"
                f" ({self._obstacle or 'its images may still be on their way'})."
                " Raise the engine option start_timeout."
            ) from None

    async def _create(self) -> None:
        while True:
            try:
                return await to_completion(self._api.create("pods", self._manifest))
            except RefusedError as error:
                # Pods that were just deleted count against a quota for a few seconds more.
                if "exceeded quota" not in error.reason and error.status != HTTPStatus.CONFLICT:
                    raise
                self._note_obstacle(error.reason, _NO_ROOM_ADVICE)
            await asyncio.sleep(1)

    async def _wait(self) -> Object:
        self._note_obstacle(None)
        seconds = min(_FIRST_WATCH_SECONDS, self._options.schedule_timeout)
        while True:
            async with aclosing(self._api.watch_pod(self._name, math.ceil(seconds))) as changes:
                async for pod in changes:
                    if self._is_ready(pod):
                        return pod
            if not (found := await self._api.get(f"pods/{self._name}")):
                raise PodEndedError(status.removal_reason(await events(self._api, self._name)))
            if self._is_ready(found):
                return found
            if found["spec"].get("nodeName"):
                # Only events tell why a node cannot set a pod up. They are dear to search.
                told = await events(self._api, self._name) if status.awaits_set_up(found) else ()
                self._note_obstacle(
                    status.set_up_failure(told), "Check the runtime class and the pod overlay."
                )
            # A cluster that is slow to start pods is not helped by being asked often.
            left = self._obstructed_since + self._options.schedule_timeout - time.monotonic()
            seconds = min(seconds * 2, _LONGEST_WATCH_SECONDS, max(left, 1) if self._obstacle else math.inf)

    def _is_ready(self, pod: Object) -> bool:
        if reason := status.end_reason(pod, self._main):
            raise PodEndedError(
                reason, None if status.is_being_deleted(pod) else status.fatal_exit(pod, self._main)
            )
        if failure := status.pull_failure(pod):
            raise self._pull_error(*failure)
        if words := status.create_failure(pod):
            remedy = ' This namespace admits no root: give a numeric user, such as "1000".'
            raise StartError(
                f"The sandbox did not start ({words}).{remedy if 'runAsNonRoot' in words else ''}"
            )
        if words := status.unschedulable(pod):
            self._note_obstacle(words, self._placement_advice(words))
        return status.is_running(pod, self._main)

    def _note_obstacle(self, obstacle: str | None, remedy: str = "") -> None:
        """Note what holds the pod up, and give up once something has for too long."""
        if not self._obstacle:
            self._obstructed_since = time.monotonic()
        self._obstacle = obstacle
        if obstacle and time.monotonic() - self._obstructed_since >= self._options.schedule_timeout:
            raise StartError(f"The cluster cannot place the sandbox's pod ({obstacle}). {remedy}")

    def _placement_advice(self, words: str) -> str:
        if "persistentvolume" in words.lower().replace(" ", ""):
            return "Check the engine options storage_class and volume_size, and any external volume's claim."
        if "node affinity/selector" not in words or "Insufficient" in words:
            return _NO_ROOM_ADVICE
        wanted = self._options.architecture
        other = "amd64" if wanted == "arm64" else "arm64"
        return (
            f"The pod asks for an {wanted} node. If the cluster's are {other}: {_push_advice(other)}, and "
            f"set the engine option architecture={other}. Otherwise check the overlay's choice of nodes, or "
            "raise the engine option schedule_timeout to wait for one."
        )

    def _pull_error(self, image: str, words: str) -> ImageError:
        remedy = "Check its name, push it where the nodes can pull it, or set the engine option pull_secrets."
        if image in (self._options.runtime(), self._options.default_image()):
            push = _push_advice(self._options.architecture)
            remedy = f"{push}, and set the engine option registry=REGISTRY."
        return ImageError(f"The cluster cannot pull {image} ({words}). {remedy}")


def _push_advice(architecture: str) -> str:
    words = f"Push Farhand's images for {architecture} to a registry"
    return advice("push-images", words, architecture=architecture)
