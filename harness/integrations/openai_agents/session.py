"""A sandbox session for the OpenAI Agents SDK, on one Farhand sandbox."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from agents.sandbox import errors
from agents.sandbox.session import BaseSandboxSession, SandboxSessionState, snapshot_lifecycle
from agents.sandbox.session.pty_types import PtyExecUpdate
from agents.sandbox.session.workspace_payloads import coerce_write_payload
from agents.sandbox.types import ExecResult, ExposedPortEndpoint, User
from pydantic import Field

from harness.errors import HarnessError, UsageError
from harness.integrations.openai_agents import archives
from harness.integrations.openai_agents.commands import RunningCommands
from harness.sandbox import ForwardedPort, Sandbox, SandboxError
from harness.sandbox.commands import LARGEST_MAX_OUTPUT, Command

_LOG_IN = "[ ! -r /etc/profile ] || . /etc/profile; [ ! -r ~/.profile ] || . ~/.profile; "


class FarhandSandboxSessionState(SandboxSessionState):
    """What the SDK stores of a session, in order to resume it."""

    type: Literal["farhand"] = "farhand"
    ticket: str = Field(repr=False)
    """A secret: whoever holds it controls the sandbox."""


class FarhandSandboxSession(BaseSandboxSession):
    """The SDK's commands, files and snapshots, carried out in a Farhand sandbox."""

    state: FarhandSandboxSessionState

    def __init__(self, box: Sandbox, state: FarhandSandboxSessionState) -> None:
        self.box = box
        self.state = state
        self._commands = RunningCommands()
        self._forwards: dict[int, ForwardedPort] = {}

    # ---- Life ----

    async def running(self) -> bool:
        return self.box.operations.failure is None

    async def _ensure_backend_started(self) -> None:
        if not await self.running():
            await self.box.detach()
            self._forwards.clear()
            self.box = await Sandbox.attach(self.state.ticket, restart=True)
            self.state.ticket = self.box.ticket
            self._set_start_state_preserved(True)

    async def _shutdown_backend(self) -> None:
        await self.box.stop()

    # ---- Commands ----

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
    ) -> ExecResult:
        """The inherited one would change the user with `sudo`."""
        try:
            with _transport(command):
                done = await self.box.run(
                    self._program(command, shell),
                    user=_name(user),
                    timeout=timeout,
                    max_output=LARGEST_MAX_OUTPUT,
                )
        except UsageError as error:
            if not await self.running():
                raise errors.ExecTransportError(command=command, cause=error, message=str(error)) from error
            return ExecResult(stdout=b"", stderr=str(error).encode(), exit_code=126)
        if done.timed_out:
            raise errors.ExecTimeoutError(command=command, timeout_s=timeout)
        if done.truncated:
            message = f"The command printed more than {LARGEST_MAX_OUTPUT >> 20} MiB."
            raise errors.ExecTransportError(command=command, message=message, retryable=False)
        stderr = done.stderr
        if done.spawn_errno is not None:
            stderr = f"{done.spawn_error}\n".encode()
        return ExecResult(stdout=done.stdout, stderr=stderr, exit_code=done.exit_code)

    async def _exec_internal(self, *command: str | Path, timeout: float | None = None) -> ExecResult:
        return await self.exec(*command, timeout=timeout, shell=False)

    def _program(self, command: Sequence[str | Path], shell: bool | list[str]) -> Command:
        """The SDK's default is `sh -lc`. The shell that waits ready does the same without starting anew."""
        argv = self._prepare_exec_command(*command, shell=shell, user=None)
        return _LOG_IN + argv[-1] if shell is True else argv

    def supports_pty(self) -> bool:
        """Without this, the SDK kills a model's command after ten seconds rather than let it run on."""
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: bool | list[str] = True,
        user: str | User | None = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        program = self._program(command, shell)
        with _transport(command):
            try:
                number = await self._commands.start(self.box, program, _name(user), timeout, tty=tty)
            except UsageError as error:
                return PtyExecUpdate(None, str(error).encode(), 126, None)
            return await self._commands.collect(number, yield_time_s, max_output_tokens)

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        with _transport(["write_stdin"]):
            return await self._commands.answer(session_id, chars, yield_time_s, max_output_tokens)

    async def pty_terminate_all(self) -> None:
        await self._commands.end_all()

    # ---- Ports ----

    async def _resolve_exposed_port(self, port: int) -> ExposedPortEndpoint:
        """An address on this machine's loopback, which lasts until the sandbox stops."""
        try:
            if port not in self._forwards or self.box.closed:
                self._forwards[port] = await self.box.forward(port)
        except HarnessError as error:
            raise errors.ExposedPortUnavailableError(
                port=port, exposed_ports=self.state.exposed_ports, reason="backend_unavailable", cause=error
            ) from error
        return ExposedPortEndpoint(*self._forwards[port].address)

    # ---- Files ----

    async def _validate_path_access(self, path: Path | str, *, for_write: bool = False) -> Path:
        """In the sandbox, so that a link cannot lead the SDK's file tools out of the workspace."""
        return await self._validate_remote_path_access(path, for_write=for_write)

    async def read(self, path: Path, *, user: str | User | None = None) -> io.IOBase:
        checked = await self._validate_path_access(path)
        try:
            return io.BytesIO(await self.box.read_file(checked, user=_name(user)))
        except FileNotFoundError as error:
            raise errors.WorkspaceReadNotFoundError(path=path, cause=error) from error
        except (OSError, HarnessError) as error:
            raise errors.WorkspaceArchiveReadError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: str | User | None = None) -> None:
        stream = coerce_write_payload(path=path, data=data).stream
        checked = await self._validate_path_access(path, for_write=True)
        try:
            await self.box.write_file(checked, archives.chunks(stream), user=_name(user))
        except (OSError, HarnessError) as error:
            raise errors.WorkspaceArchiveWriteError(path=path, cause=error) from error

    async def persist_workspace(self) -> io.IOBase:
        left_out = self._persist_workspace_skip_relpaths() | self._mount_relpaths_within_workspace()
        return await archives.pack(self.box, self._workspace_root_path(), left_out)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        await self._hydrate(data, clear=False)

    async def _restore_snapshot_into_workspace_on_resume(self) -> None:
        """The inherited one would empty the workspace before it knows that the snapshot can be read."""
        async with snapshot_lifecycle.workspace_archive_on_resume(self, clear_workspace=False) as data:
            await self._hydrate(data, clear=True)

    async def _hydrate(self, data: io.IOBase, *, clear: bool) -> None:
        root = self._workspace_root_path()
        with await archives.checked(data, root, self._mount_relpaths_within_workspace()) as archive:
            if clear:
                await self._clear_workspace_root_on_resume()
            await archives.unpack(self.box, archive, root)


def _name(user: str | User | None) -> str | None:
    return user.name if isinstance(user, User) else user


@contextmanager
def _transport(command: Sequence[str | Path]) -> Iterator[None]:
    try:
        yield
    except SandboxError as error:
        raise errors.ExecTransportError(
            command=command, cause=error, message=str(error), retryable=error.retry_safe
        ) from error
