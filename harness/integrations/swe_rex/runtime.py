"""`FarhandRuntime`: SWE-ReX's commands, sessions and files, in a Farhand sandbox."""

import asyncio
import io
import logging
import os
from collections.abc import Awaitable, Callable
from typing import TypeVar

from swerex.exceptions import (
    CommandTimeoutError,
    NonZeroExitCodeError,
    SessionDoesNotExistError,
    SessionExistsError,
    SwerexException,
)
from swerex.runtime import abstract as rex

from harness.errors import HarnessError
from harness.integrations.swe_rex.session import TerminalSession, failure_message
from harness.sandbox import Sandbox, SyncSandbox
from harness.sandbox.commands import LARGEST_MAX_OUTPUT
from sandbox_agent.wire import sandbox_pb2 as wire

T = TypeVar("T")


class FarhandRuntime(rex.AbstractRuntime):
    """A SWE-ReX runtime on a sandbox. Each call may come from another event loop, as SWE-agent's do.

    A failure of the sandbox itself is raised as a `SwerexException`.

    Attributes:
        box: The sandbox, which `close` leaves running.
    """

    def __init__(self, box: SyncSandbox, *, logger: logging.Logger | None = None) -> None:
        self.box = box
        self.logger = logger or logging.getLogger(__name__)
        self._sessions: dict[str, TerminalSession] = {}

    async def is_alive(self, *, timeout: float | None = None) -> rex.IsAliveResponse:
        """Say whether the sandbox answers within the timeout."""
        try:
            async with asyncio.timeout(timeout):
                await self._call(lambda box: box.perform(wire.Operation(ping=wire.Ping())))
        except (SwerexException, TimeoutError) as error:
            return rex.IsAliveResponse(is_alive=False, message=str(error) or "The sandbox did not answer.")
        return rex.IsAliveResponse(is_alive=True)

    async def create_session(self, request: rex.CreateSessionRequest) -> rex.CreateSessionResponse:
        """Start a bash on a terminal. Raises SessionExistsError if the name is taken."""
        if request.session in self._sessions:
            raise SessionExistsError(f"The session {request.session!r} already exists.")
        session = self._sessions[request.session] = TerminalSession()
        try:
            return await self._call(lambda box: session.start(box, request))
        except BaseException:
            self._sessions.pop(request.session, None)
            raise

    async def run_in_session(self, action: rex.Action) -> rex.Observation:
        """Run a command in a session, type to its interactive program, or interrupt it."""
        session = self._session(action.session)
        return await self._call(lambda box: session.run(box, action))

    async def close_session(self, request: rex.CloseSessionRequest) -> rex.CloseSessionResponse:
        """End a session and all that it started."""
        session = self._session(request.session)
        del self._sessions[request.session]
        await self._call(lambda _: session.close())
        return rex.CloseBashSessionResponse()

    async def execute(self, command: rex.Command) -> rex.CommandResponse:
        """Run a command apart from any session, as `subprocess.run` would. Its `env` adds to the sandbox's.

        Raises:
            CommandTimeoutError: Its timeout passed, and it was killed.
            NonZeroExitCodeError: It failed, and `check` is set.
            OSError: It could not start.
        """
        words = [command.command] if isinstance(command.command, str) else command.command
        done = await self._call(
            lambda box: box.run(
                ["/bin/sh", "-c", *words] if command.shell else words,
                cwd=command.cwd,
                env=command.env,
                timeout=command.timeout,
                merge_output=command.merge_output_streams,
                max_output=LARGEST_MAX_OUTPUT,
            )
        )
        if done.spawn_errno is not None:
            raise OSError(done.spawn_errno, os.strerror(done.spawn_errno), done.spawn_path)
        if done.timed_out:
            raise CommandTimeoutError(f"The command {command.command!r} timed out after {command.timeout} s.")
        stdout, stderr = (data.decode(errors="backslashreplace") for data in (done.stdout, done.stderr))
        exit_code = -done.signal if done.signal else done.exit_code
        if command.check and exit_code:
            raise NonZeroExitCodeError(failure_message(command, exit_code, stdout + stderr))
        return rex.CommandResponse(stdout=stdout, stderr=stderr, exit_code=exit_code)

    async def read_file(self, request: rex.ReadFileRequest) -> rex.ReadFileResponse:
        """Read a file as `Path.read_text` would, by default as UTF-8."""
        data = await self._call(lambda box: box.read_file(request.path))
        with io.TextIOWrapper(io.BytesIO(data), request.encoding or "utf-8", request.errors) as text:
            return rex.ReadFileResponse(content=text.read())

    async def write_file(self, request: rex.WriteFileRequest) -> rex.WriteFileResponse:
        """Write a file as UTF-8, making missing parents."""
        await self._call(lambda box: box.write_file(request.path, request.content))
        return rex.WriteFileResponse()

    async def upload(self, request: rex.UploadRequest) -> rex.UploadResponse:
        """Copy a file or a directory from the host to this path in the sandbox."""
        await self._call(lambda box: box.upload(request.source_path, request.target_path))
        return rex.UploadResponse()

    async def close(self) -> rex.CloseResponse:
        """End all sessions."""
        for name in list(self._sessions):
            await self.close_session(rex.CloseBashSessionRequest(session=name))
        return rex.CloseResponse()

    def _session(self, name: str) -> TerminalSession:
        if name not in self._sessions:
            raise SessionDoesNotExistError(f"The session {name!r} does not exist.")
        return self._sessions[name]

    async def _call(self, work: Callable[[Sandbox], Awaitable[T]]) -> T:
        try:
            return await self.box.acall(work)
        except HarnessError as error:
            raise SwerexException(str(error)) from error
