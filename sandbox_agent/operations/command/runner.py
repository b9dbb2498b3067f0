"""Runs one command, from its checks to its result."""

import asyncio
import errno
import math
import os
import signal
from contextlib import suppress
from functools import lru_cache

from sandbox_agent.jobs.job import Job
from sandbox_agent.operations.command.launch import Environment, Launch
from sandbox_agent.operations.command.logs import Logs
from sandbox_agent.operations.command.recorder import Recorder
from sandbox_agent.operations.command.shells import Shells, Start
from sandbox_agent.operations.command.variables import Variables
from sandbox_agent.operations.context import Site
from sandbox_agent.process.child import Child
from sandbox_agent.process.pipes import unread, write_all
from sandbox_agent.process.users import User
from sandbox_agent.shared.failure import OperationError
from sandbox_agent.wire import sandbox_pb2 as wire

MAX_CAPTURE_BYTES = 256 << 20
"""The most that head_bytes and tail_bytes may come to."""
_WARM_UP_DELAY_SECONDS = 0.001
"""Starting the next shell blocks the event loop, so it waits until the result has been sent."""


class CommandRunner:
    def __init__(self, site: Site, variables: Variables, logs: Logs) -> None:
        self._loop = asyncio.get_running_loop()
        self._site = site
        self._variables = variables
        self._cgroup = site.cgroup
        self._logs = logs
        self._shells = Shells(site.processes, variables.shell)
        self._prepared = asyncio.Event()
        self._environment = lru_cache(8)(self._make_environment)

    async def prepare(self) -> None:
        """Scripts wait for this; programs do not."""
        try:
            # On someone's own machine these files would bring back the keys that the host left out.
            if self._site.processes.is_init:
                await self._variables.read_start_up_files()
        finally:
            self._prepared.set()

    def close(self) -> None:
        self._shells.close()

    async def run(self, job: Job) -> wire.Result:
        command = job.operation.command
        _check(command, self._variables.shell)
        is_script = command.HasField("script")
        if is_script:
            await self._prepared.wait()
        launch = self._launch(job.operation, is_script)
        before = self._cgroup.strikes()

        answer = wire.Result()
        result = answer.command
        fresh = False
        while start := await self._start(command, launch, result, fresh=fresh):
            if await self._supervise(job, start, launch, result):
                break
            fresh = True

        after = self._cgroup.strikes()
        result.out_of_memory = after.memory > before.memory
        result.out_of_processes = after.processes > before.processes
        if result.out_of_processes:
            with suppress(asyncio.CancelledError):  # Too late: the command has ended.
                await self._cgroup.relieve()
        if is_script:
            self._loop.call_later(_WARM_UP_DELAY_SECONDS, self._shells.expect, launch)
        return answer

    def _launch(self, operation: wire.Operation, is_script: bool) -> Launch:
        command, user = operation.command, self._site.user(operation)
        env = self._environment(user, is_script, *sorted(command.env.items()))
        has_input = bool(operation.input or operation.streamed_input)
        return Launch(user, self._site.path(command.cwd), env, command.merge_output, has_input)

    def _make_environment(self, user: User, is_script: bool, *own: tuple[str, str]) -> Environment:
        env = self._variables.for_script(user) if is_script else self._variables.for_program(user)
        return tuple({**env, **dict(own)}.items())

    async def _start(
        self, command: wire.Command, launch: Launch, result: wire.CommandResult, *, fresh: bool
    ) -> Start | None:
        """Start the process, or say in the result why it did not."""
        for last_try in (False, True):
            try:
                if command.HasField("script"):
                    return await self._shells.start(command.script, launch, fresh=fresh)
                await self._site.processes.turn()
                return Start(launch.spawn(self._site.processes, list(command.argv.arguments)))
            except OSError as error:
                if last_try or not await self._repair(error, launch):
                    result.spawn_errno = error.errno or errno.EIO
                    result.spawn_path = os.fsencode(error.filename or "").decode(errors="replace")
                    break
        return None

    async def _repair(self, error: OSError, launch: Launch) -> bool:
        """Undo what an earlier command did that would stop every later one."""
        if error.errno == errno.EAGAIN:
            await self._cgroup.relieve()
            await asyncio.sleep(0.05)  # The dead count against the limit until they are reaped.
            return True
        if error.errno == errno.ENOENT and error.filename == launch.cwd == self._site.workdir:
            self._site.make_workdir()
            return True
        return False

    async def _supervise(self, job: Job, start: Start, launch: Launch, result: wire.CommandResult) -> bool:
        """See a process to its end. False if it was a waiting shell that died without reading its script."""
        child, began = start.child, self._loop.time()
        if start.waited:
            child.resume()  # Before the script, which could otherwise hear of it.
        feeding = _feed(job, start, launch)
        recorder = Recorder(job, child, self._logs, launch.user)
        limit = job.operation.command.timeout_seconds or math.inf
        cancel = None
        try:
            try:
                result.timed_out = not await child.ends_within(limit)
            except asyncio.CancelledError as error:
                cancel, result.cancelled = error, child.status is None
            if result.timed_out or result.cancelled:
                await self._kill(child)
            elif start.waited and not _script_was_read(child, feeding):
                if cancel:
                    raise cancel
                return False
        finally:
            recorder.finish(result)
            if feeding:
                feeding.cancel()
                feeding.add_done_callback(lambda _: child.close_stdin())
            else:
                child.close_stdin()
        result.duration_seconds = self._loop.time() - began
        job.started(child.pid, result.log_path)
        if child.status is None or child.status < 0:
            result.signal = signal.SIGKILL if child.status is None else -child.status
        else:
            result.exit_code = child.status
        return True

    async def _kill(self, child: Child) -> None:
        try:
            await self._site.processes.kill(child)
        except asyncio.CancelledError:  # An operation is cancelled only once, here just after its timeout.
            await self._site.processes.kill(child)


def _feed(job: Job, start: Start, launch: Launch) -> asyncio.Task[bool] | None:
    """Send the script and the input. Most need only one write, and so no task."""
    if (stdin := start.child.stdin) is None:
        return None
    try:
        written = os.write(stdin, start.preamble)
    except BrokenPipeError:
        written = 0
    if written == len(start.preamble) and not launch.has_input:
        return None

    async def send() -> bool:
        try:
            await write_all(stdin, memoryview(start.preamble)[written:])
            async for chunk in job.input():
                await write_all(stdin, chunk)
        except BrokenPipeError:
            if job.fed:
                job.fed.end()
            return False
        if launch.has_input:
            start.child.close_stdin()
        return True

    return asyncio.create_task(send())


def _script_was_read(shell: Child, feeding: asyncio.Task[bool] | None) -> bool:
    assert shell.stdin is not None
    return (feeding is None or (feeding.done() and feeding.result())) and not unread(shell.stdin)


def _check(command: wire.Command, shell: str) -> None:
    problem = None
    if command.HasField("script"):
        if not shell:
            problem = "This image has no shell, so it cannot run a script. Give the command as an argv."
        elif "\0" in command.script:
            problem = "The command holds a NUL character, which no shell accepts. To print one: printf '\\0'."
    elif not command.argv.arguments or not command.argv.arguments[0]:
        problem = "A command needs a script, or an argv that starts with a program."
    elif any("\0" in argument for argument in command.argv.arguments):
        problem = "An argument cannot hold a NUL character."
    for name, value in command.env.items():
        if not name or "=" in name or "\0" in name + value:
            problem = f"The variable {name!r} needs a name without '=', and cannot hold a NUL character."
    if not command.timeout_seconds >= 0:
        problem = f"A timeout cannot be {command.timeout_seconds} seconds."
    if problem:
        raise OperationError(wire.FAILURE_KIND_INVALID, problem)
    if command.head_bytes + command.tail_bytes > MAX_CAPTURE_BYTES:
        raise OperationError(
            wire.FAILURE_KIND_LIMIT,
            f"At most {MAX_CAPTURE_BYTES >> 20} MiB of a stream can be kept. Stream the output instead.",
        )
