"""A sandbox client for the OpenAI Agents SDK, which makes, finds and removes Farhand sandboxes."""

import uuid
from collections.abc import Iterable
from typing import Unpack

from agents.sandbox import Manifest
from agents.sandbox.session import BaseSandboxClient, SandboxSession, SandboxSessionState
from agents.sandbox.session.dependencies import Dependencies
from agents.sandbox.session.manager import Instrumentation
from agents.sandbox.snapshot import SnapshotBase, SnapshotSpec, resolve_snapshot
from agents.sandbox.workspace_paths import sandbox_path_grant_host_path

from harness.errors import UsageError
from harness.integrations.openai_agents.session import FarhandSandboxSession, FarhandSandboxSessionState
from harness.sandbox import Mount, Sandbox, SandboxLostError, SandboxOptions, SandboxSpec
from harness.sandbox.engine import capabilities_of
from harness.sandbox.ticket import Ticket

_ACCESS = ("engine", "engine_options", "mounts", "network", "allow_hosts")


class FarhandSandboxClient(BaseSandboxClient[None]):
    """The SDK's sandbox client, for Farhand sandboxes.

    Takes the arguments of `Sandbox.open`, and the `exposed_ports` that `resolve_exposed_port` may forward.
    A stored state never decides what a sandbox may reach.
    """

    backend_id = "farhand"
    supports_default_options = True

    def __init__(
        self,
        image: str | SandboxSpec | None = None,
        *,
        exposed_ports: Iterable[int] = (),
        instrumentation: Instrumentation | None = None,
        dependencies: Dependencies | None = None,
        **options: Unpack[SandboxOptions],
    ) -> None:
        self._spec = SandboxSpec.of(image, **options)
        self._exposed_ports = tuple(dict.fromkeys(exposed_ports))
        if bad := [each for each in self._exposed_ports if not (isinstance(each, int) and 0 < each < 65536)]:
            raise UsageError(f"An exposed port is a number from 1 to 65535; got {bad[0]!r}.")
        self._instrumentation = instrumentation
        self._dependencies = dependencies

    async def create(
        self,
        *,
        snapshot: SnapshotSpec | SnapshotBase | None = None,
        manifest: Manifest | None = None,
        options: None = None,
    ) -> SandboxSession:
        if options is not None:
            raise UsageError("Give the image and other options to FarhandSandboxClient, and none to the run.")
        manifest = self._validate_manifest_for_create(manifest or Manifest())
        session_id = uuid.uuid4()
        snapshot = resolve_snapshot(snapshot, str(session_id))
        box = await Sandbox.create(await self._spec_for(manifest))
        state = FarhandSandboxSessionState(
            session_id=session_id,
            manifest=manifest,
            snapshot=snapshot,
            ticket=box.ticket,
            exposed_ports=self._exposed_ports,
        )
        return self._wrap_session(FarhandSandboxSession(box, state), instrumentation=self._instrumentation)

    async def resume(self, state: SandboxSessionState) -> SandboxSession:
        """The same sandbox if it is left; or else a new one, which the SDK fills from the snapshot."""
        if not isinstance(state, FarhandSandboxSessionState):
            raise TypeError(f"This client cannot resume a session of the {state.type} backend.")
        state.assert_path_grants_rebound()
        spec, before = await self._spec_for(state.manifest), Ticket.decode(state.ticket).spec
        if changed := [name for name in _ACCESS if getattr(spec, name) != getattr(before, name)]:
            raise UsageError(f"The session's sandbox was made with another `{changed[0]}`. Create a new one.")
        try:
            box, preserved = await Sandbox.attach(state.ticket, restart=True), True
        except SandboxLostError:
            box, preserved = await Sandbox.create(spec), False
            state.workspace_root_ready = False
        state.ticket, state.exposed_ports = box.ticket, self._exposed_ports
        session = FarhandSandboxSession(box, state)
        session._set_start_state_preserved(preserved)
        return self._wrap_session(session, instrumentation=self._instrumentation)

    async def delete(self, session: SandboxSession) -> SandboxSession:
        if not isinstance(session._inner, FarhandSandboxSession):
            raise TypeError(f"This client cannot delete a session of the {session.state.type} backend.")
        await session._inner.box.destroy()
        return session

    def deserialize_session_state(self, payload: dict[str, object]) -> SandboxSessionState:
        return self._deserialize_session_state_payload(payload, FarhandSandboxSessionState)

    async def _spec_for(self, manifest: Manifest) -> SandboxSpec:
        granted = [
            Mount(sandbox_path_grant_host_path(grant), grant.path, grant.read_only)
            for grant in manifest.extra_path_grants
            if grant.host_path is not None
        ]
        return SandboxSpec.of(
            self._spec,
            workdir=manifest.root,
            env={**self._spec.env, **await manifest.environment.resolve()},
            mounts=[*self._spec.mounts, *granted],
            labels={**self._spec.labels, "farhand.host": "openai-agents"},
            # The SDK's `shutdown` leaves the files for a resume, and its `delete` removes them.
            keep=(engine := capabilities_of(self._spec.engine)).keeps_files and engine.isolates,
        )
