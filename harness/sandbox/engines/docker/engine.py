"""The Docker engine: finds, lists and removes the containers that are sandboxes."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from pydantic import Field, JsonValue

from harness.concurrency import in_thread
from harness.images import cache
from harness.sandbox.engine import (
    ID_LABEL,
    NAME_PREFIX,
    EngineCapabilities,
    SandboxInfo,
    Snapshots,
    engine_class,
)
from harness.sandbox.engines.docker.config import IMAGE_LABEL, snapshot_lock
from harness.sandbox.engines.docker.container import LIVE_STATES, Container
from harness.sandbox.engines.docker.daemon import Daemon
from harness.sandbox.engines.docker.sockets import SocketFolder, sweep_folders
from harness.sandbox.spec import SandboxSpec, StrictModel

if TYPE_CHECKING:
    from harness.sandbox.engines.docker.client import Client


class DockerOptions(StrictModel):
    """The `engine_options` of the Docker engine."""

    host: str | None = None
    """As DOCKER_HOST."""
    context: str | None = None
    host_config: dict[str, JsonValue] = Field(default_factory=dict)
    """Fields of the Docker API's HostConfig, which replace Farhand's."""


class DockerEngine:
    """The `Engine` named "docker"."""

    capabilities = EngineCapabilities(mounts=True, snapshots=True, keeps_files=True)

    def __init__(self, options: Mapping[str, JsonValue]) -> None:
        self._options = DockerOptions(**options)
        self.daemon = Daemon.find(self._options.host, self._options.context)

    @property
    def snapshots(self) -> Snapshots:
        from harness.sandbox.engines.docker.snapshot import DockerSnapshots

        return DockerSnapshots(self.daemon)

    def instance(self, sandbox_id: str, spec: SandboxSpec) -> Container:
        return Container(self.daemon, sandbox_id, spec, self._options.host_config)

    async def list(self) -> list[SandboxInfo]:
        records = await self.daemon.call(lambda api: api.containers(all=True, filters={"label": ID_LABEL}))
        # Labels pass to whatever is run from a commit of a sandbox. Its name does not.
        return [
            _info(record)
            for record in records
            if f"/{NAME_PREFIX}{record['Labels'][ID_LABEL]}" in (record["Names"] or ())
        ]

    async def remove(self, sandbox_id: str, *, force: bool = True) -> bool:
        return await self.daemon.call(_remove, sandbox_id, force)

    async def sweep(self) -> None:
        await in_thread(sweep_folders)


def find_docker(name: str, options: Mapping[str, JsonValue]) -> DockerEngine | None:
    """Make the named engine if it runs on Docker, for work that needs the daemon itself. Else return None."""
    make = engine_class(name)
    return make(options) if isinstance(make, type) and issubclass(make, DockerEngine) else None


def _info(record: Mapping[str, Any]) -> SandboxInfo:
    labels, state = record["Labels"], record["State"]
    return SandboxInfo(
        id=labels[ID_LABEL],
        engine="docker",
        image=labels.get(IMAGE_LABEL, record["Image"]),
        state="starting" if state == "created" else "running" if state in LIVE_STATES else "stopped",
        created=datetime.fromtimestamp(record["Created"], UTC),
        labels={name: value for name, value in labels.items() if name not in (ID_LABEL, IMAGE_LABEL)},
    )


def _remove(api: Client, sandbox_id: str, force: bool) -> bool:
    outcome = api.discard_container(NAME_PREFIX + sandbox_id, force)
    if outcome != "spared":
        SocketFolder(sandbox_id).remove()
        cache.forget_lock(snapshot_lock(NAME_PREFIX + sandbox_id))
    return outcome == "removed"
