"""Starts the pod of one sandbox, opens tunnels to it, and says why it ended."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from http import HTTPStatus
from typing import Literal

from harness import images
from harness.errors import HarnessError, UsageError, advice
from harness.images.progress import silent
from harness.sandbox.engine import AGENT, NAME_PREFIX, TUNNEL_SOCKET, OnProgress
from harness.sandbox.engines.kubernetes import status, storage
from harness.sandbox.engines.kubernetes.api import KubernetesApi, Object, RefusedError
from harness.sandbox.engines.kubernetes.isolation import IsolationCheck
from harness.sandbox.engines.kubernetes.manifest import (
    DESCRIBE,
    SANDBOX,
    PodVariant,
    awaits_host,
    sandbox_pod,
)
from harness.sandbox.engines.kubernetes.options import KubernetesOptions
from harness.sandbox.engines.kubernetes.settings import check_settings
from harness.sandbox.engines.kubernetes.startup import PodEndedError, PodStartup, events
from harness.sandbox.engines.kubernetes.stream import ExecStream
from harness.sandbox.errors import EngineError, StartError
from harness.sandbox.main_plan import ImageConfig, main_arguments, needs_image
from harness.sandbox.spec import SandboxSpec
from harness.sandbox.transport.routes import TunnelRoute, choose_route
from harness.text import one_line
from sandbox_agent.shared.pod import EXIT_FAILED, EXIT_OTHER_WORKDIR, RECEIVED, VARIABLES_SOCKET, LateSettings

_RELAY = (*images.PYTHON, *AGENT, "relay")


class Pod:
    """The `Instance` of the Kubernetes engine. It is also `Forkable`."""

    route: Literal["tunnel"] = "tunnel"

    def __init__(
        self, api: KubernetesApi, sandbox_id: str, spec: SandboxSpec, options: KubernetesOptions
    ) -> None:
        _check(spec)
        self._api = api
        self._id = sandbox_id
        self._name = NAME_PREFIX + sandbox_id
        self._path = f"pods/{self._name}"
        self._spec = spec
        self._options = options
        self._tunnel = TunnelRoute(self._open_tunnel)
        self._main: list[str] = []
        self._has_connected = False
        self._refusal: EngineError | None = None
        self._ending: str | None = None

    @asynccontextmanager
    async def starting(self, token_hash: str, progress: OnProgress | None) -> AsyncIterator[None]:
        report = progress or silent
        variant = PodVariant(restricted=self._options.restricted)
        self._main = main_arguments(self._spec, await self._image_config())
        await self._require_isolation(token_hash, report)
        report(images.Progress("Starting a pod"))
        if settings := await self._late_settings(await self._start(token_hash, variant)):
            await self._send(settings)
        try:
            yield
        except StartError as error:
            if self._refusal and not self._ending:
                raise StartError(f"The sandbox's pod runs, but cannot be reached. {self._refusal}") from error
            raise

    async def address(self) -> str:
        # Later on this may pass: an API server that has just restarted forbids all for a moment.
        if isinstance(self._refusal, RefusedError) and self._refusal.status == HTTPStatus.FORBIDDEN:
            raise self._refusal
        return await self._tunnel.address()

    async def ended(self) -> str | None:
        if self._ending is None:
            pod = await self._api.get(self._path)
            self._ending = (
                status.end_reason(pod, SANDBOX)
                if pod
                else status.removal_reason(await events(self._api, self._name))
            )
        return self._ending

    async def image_id(self) -> str | None:
        pod = await self._api.get(self._path)
        return storage.image_id(pod) if pod else None

    async def own_volumes(self) -> dict[str, str]:
        pod = await self._api.get(self._path)
        return storage.own_mounts(pod) if pod else {}

    async def restart(self, token_hash: str) -> None:
        """Do nothing: a pod that has stopped has lost its files."""

    async def stop(self) -> None:
        await self._api.delete(self._path)

    async def close(self) -> None:
        await self._tunnel.close()
        if self._ending:
            # The cluster keeps a stopped pod only to say why it stopped, and that has been heard.
            with suppress(HarnessError):
                await self.stop()

    def manifest(self, token_hash: str, variant: PodVariant) -> Object:
        """The manifest that the pod is created from."""
        return sandbox_pod(self._id, self._spec, self._options, token_hash, variant, self._main)

    async def _require_isolation(self, token_hash: str, progress: OnProgress) -> None:
        if self._spec.network == "none":
            manifest = self.manifest(token_hash, PodVariant(restricted=self._options.restricted))
            await IsolationCheck(self._api, self._spec, self._options).require(manifest, progress)

    async def _late_settings(self, pod: Object) -> LateSettings | None:
        """What the running pod waits for. A manifest is stored, logged, and shown to all who list pods."""
        return {"variables": self._spec.env} if awaits_host(self._spec) else None

    async def _image_config(self) -> ImageConfig:
        """The image's configuration, if it matters. Farhand's default image starts nothing."""
        if not self._spec.image or not needs_image(self._spec):
            return {}
        from harness.sandbox.engines.kubernetes.image_config import image_config

        return await image_config(self._spec.image, self._options.architecture)

    async def _start(self, token_hash: str, variant: PodVariant) -> Object:
        if variant.restricted and (
            self._spec.as_docker or self._spec.container.cap_add or self._spec.container.privileged
        ):
            or_tight = "" if self._spec.compose else f", or {advice('tight', 'as_docker=False')}"
            raise UsageError(
                "The restricted Pod Security level allows no root and no capabilities, so a sandbox cannot "
                f"run as on Docker. Use a baseline namespace{or_tight}."
            )
        try:
            return await PodStartup(
                self._api, self._options, self.manifest(token_hash, variant), SANDBOX
            ).run()
        except RefusedError as error:
            if variant.restricted or 'violates PodSecurity "restricted' not in error.reason:
                raise
            return await self._start(token_hash, replace(variant, restricted=True))
        except PodEndedError as error:
            if (better := _next_variant(variant, error.exit)) == variant:
                raise
            await self._api.delete(self._path, gracePeriodSeconds=0)
            try:
                return await self._start(token_hash, better)
            except PodEndedError as second:
                raise (error if better.through_shell else second) from None

    async def _send(self, settings: LateSettings) -> None:
        async with aclosing(await self._api.exec(self._name, SANDBOX, [*_RELAY, VARIABLES_SOCKET])) as relay:
            with suppress(OSError):
                async with asyncio.timeout(60):
                    await relay.send(json.dumps(settings).encode() + b"\n")
                    if (answer := await relay.receive()) == RECEIVED:
                        return
                    if answer:
                        raise PodEndedError(one_line(answer[:500].decode(errors="replace")))
        raise PodEndedError(
            await self.ended() or f"its variables did not arrive ({relay.failure or 'cut off'})"
        )

    async def _open_tunnel(self) -> ExecStream:
        try:
            stream = await self._api.exec(self._name, SANDBOX, [*_RELAY, TUNNEL_SOCKET])
        except EngineError as error:
            self._refusal = None if self._has_connected else error
            raise
        self._has_connected, self._refusal = True, None
        return stream


def _next_variant(variant: PodVariant, exit: status.ContainerExit | None) -> PodVariant:
    """The variant to try after a pod ended with `exit`. The same one if no other would help."""
    if exit is None or exit.container != DESCRIBE or exit.reason != "Error" or exit.status == EXIT_FAILED:
        return variant
    if exit.status == EXIT_OTHER_WORKDIR:
        return replace(variant, own_workdir=variant.own_workdir or exit.last_line)
    return replace(variant, through_shell=True)


def _check(spec: SandboxSpec) -> None:
    if spec.mounts:
        raise UsageError(f"A pod cannot mount {spec.mounts[0].source} from this machine. Upload it instead.")
    check_settings(spec)
    choose_route(spec.route, no_direct="a pod can be reached only through the tunnel")
    if spec.processes not in (None, SandboxSpec.model_fields["processes"].default):
        raise UsageError("A pod cannot set its own limit on processes. Set podPidsLimit on the kubelets.")
