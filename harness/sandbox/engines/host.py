"""The host engine, which runs the agent as a plain child process with no isolation."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import BaseModel, JsonValue

from harness.concurrency import finish_in_thread, in_thread
from harness.errors import UsageError
from harness.sandbox.engine import (
    AGENT,
    EngineCapabilities,
    OnProgress,
    SandboxInfo,
    serve_arguments,
    with_agent_stderr,
)
from harness.sandbox.errors import EngineError, StartError
from harness.sandbox.private_folder import is_private, make_private, remove_private, temporary_folder
from harness.sandbox.spec import SandboxSpec
from harness.sandbox.transport.routes import DirectRoute, choose_route

if TYPE_CHECKING:
    from harness.proxy.watchdog import PauseCause

_PREFIX = "farhand-host-"
_INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR")
"""The only environment variables that commands inherit, so that no API key reaches them."""
_UNENFORCEABLE = (
    "image",
    "mounts",
    "memory",
    "cpus",
    "processes",
    "allow_hosts",
    "runtime",
    "architecture",
    "read_only",
    "container",
)
_STOP_SECONDS = 5.0


class _Record(BaseModel, frozen=True):
    """What the host engine stores on disk about a sandbox."""

    pid: int
    created: datetime
    labels: dict[str, str]
    env: dict[str, str]
    """The environment variables for a restart, since a ticket does not hold them."""


class _Folder:
    """Holds a sandbox's socket, its record and its default workdir."""

    def __init__(self, sandbox_id: str) -> None:
        self.path = temporary_folder() / (_PREFIX + sandbox_id)
        self.socket = self.path / "socket"
        self.log = self.path / "log"

    def read(self) -> _Record | None:
        with contextlib.suppress(OSError, ValueError):
            if is_private(self.path):
                return _Record.model_validate_json((self.path / "record").read_bytes())
        return None

    def write(self, record: _Record) -> None:
        (self.path / "draft").touch(0o600)
        (self.path / "draft").write_text(record.model_dump_json())
        (self.path / "draft").replace(self.path / "record")

    def agent(self) -> int | None:
        """The pid of the agent, if it runs. The number alone may be another process's by now."""
        with contextlib.suppress(OSError):
            record = self.read()
            if record and self.path.name.encode() in Path(f"/proc/{record.pid}/cmdline").read_bytes():
                return record.pid
        return None

    def is_paused(self) -> bool:
        """Whether the agent was stopped by a signal."""
        with contextlib.suppress(OSError):
            if pid := self.agent():
                return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] == b"T"
        return False

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if pid := self.agent():
                os.kill(pid, number)

    def stop(self) -> None:
        # Asked to end, the agent first kills its commands.
        for number in (signal.SIGTERM, signal.SIGKILL):
            deadline = time.monotonic() + _STOP_SECONDS
            self.signal(number)
            self.signal(signal.SIGCONT)
            while self.agent() and time.monotonic() < deadline:
                time.sleep(0.005)

    def remove(self, force: bool) -> bool:
        existed = self.read() is not None
        if self.agent() and not force:
            return False
        self.stop()
        remove_private(self.path)
        return existed


class HostProcess:
    """The `Instance` of the host engine: an agent process, and a private directory with its socket."""

    route: Literal["direct"] = "direct"

    def __init__(self, sandbox_id: str, spec: SandboxSpec) -> None:
        self._spec = spec
        self._folder = _Folder(sandbox_id)
        self._direct = DirectRoute(self._folder.socket)

    @contextlib.asynccontextmanager
    async def starting(self, token_hash: str, progress: OnProgress | None) -> AsyncIterator[None]:
        await finish_in_thread(self._spawn, token_hash, self._spec.env)
        try:
            yield
        except StartError as error:
            raise with_agent_stderr(error, self._folder.log.read_bytes()) from error

    async def address(self) -> str:
        return self._direct.address()

    async def ended(self) -> str | None:
        if self._folder.agent():
            return None
        return "its process has ended" if self._folder.read() else "it was removed"

    async def paused(self) -> "PauseCause | None":
        return "paused" if self._folder.is_paused() else None

    async def restart(self, token_hash: str) -> bool:
        if self._folder.agent():
            self._folder.signal(signal.SIGCONT)
        elif self._spec.keep and (record := self._folder.read()):
            await finish_in_thread(self._spawn, token_hash, record.env | self._spec.env)
        else:
            return False
        return True

    async def stop(self) -> None:
        await in_thread(self._folder.stop)

    async def close(self) -> None:
        self._direct.close()

    def _spawn(self, token_hash: str, env: dict[str, str]) -> None:
        spec, folder = self._spec, self._folder
        arguments = serve_arguments(
            spec, token_hash, spec.workdir or str(folder.path / "workspace"), spec.user
        )
        inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        try:
            make_private(folder.path)
            with folder.log.open("wb") as log:
                agent = subprocess.Popen(
                    [sys.executable, "-I", *AGENT, *arguments, f"--socket={folder.socket}"],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd=folder.path,
                    env={**inherited, **env},
                    start_new_session=True,
                )
            threading.Thread(target=agent.wait, name="farhand-reaper", daemon=True).start()
            kept = env if spec.keep and spec.remember_env else {}
            folder.write(_Record(pid=agent.pid, created=datetime.now(UTC), labels=spec.labels, env=kept))
        except OSError as error:
            raise EngineError(f"Cannot start the agent on this host: {error}") from error


class HostEngine:
    """The `Engine` named "host". It refuses each option that it could not enforce."""

    capabilities = EngineCapabilities(isolates=False, keeps_files=True)
    snapshots = None

    def __init__(self, options: Mapping[str, JsonValue]) -> None:
        if options:
            raise UsageError("The host engine takes no engine_options.")

    def instance(self, sandbox_id: str, spec: SandboxSpec) -> HostProcess:
        if sys.platform != "linux":
            raise UsageError("The host engine needs Linux. Use Docker.")
        plain = SandboxSpec()
        asked = [name for name in _UNENFORCEABLE if getattr(spec, name) not in (None, getattr(plain, name))]
        if spec.ask_hosts:
            asked.append("ask_hosts")
        if asked:
            raise UsageError(
                f"The host engine cannot give you {', '.join(asked)}. Leave that out, or use Docker."
            )
        choose_route(spec.route, no_tunnel="the host engine has no tunnel")
        return HostProcess(sandbox_id, spec)

    async def list(self) -> list[SandboxInfo]:
        found = []
        for path in temporary_folder().glob(f"{_PREFIX}*"):
            folder = _Folder(sandbox_id := path.name.removeprefix(_PREFIX))
            if record := folder.read():
                state: Literal["running", "stopped"] = "running" if folder.agent() else "stopped"
                found.append(SandboxInfo(sandbox_id, "host", "", state, record.created, record.labels))
        return found

    async def remove(self, sandbox_id: str, *, force: bool = True) -> bool:
        return await in_thread(lambda: _Folder(sandbox_id).remove(force))

    async def sweep(self) -> None:
        """Do nothing: an ended sandbox leaves only its directory, which is listed as a stopped sandbox."""
