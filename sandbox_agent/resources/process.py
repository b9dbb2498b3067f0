"""`ProcessResource`: a named process on pipes, with the tails of its output."""

import asyncio
import math
import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from sandbox_agent.jobs.job import STREAMS
from sandbox_agent.operations.command.runner import record_exit, record_spawn_error
from sandbox_agent.operations.command.spawning import SpawnOptions
from sandbox_agent.process.child import ChildProcess
from sandbox_agent.process.pipes import PipeReader
from sandbox_agent.resources.registry import ResourceRegistry
from sandbox_agent.resources.stdin import InputQueue
from sandbox_agent.resources.tail import OutputTail
from sandbox_agent.shared.tasks import stop
from sandbox_agent.wire import sandbox_pb2 as wire

_LISTED_COMMAND_BYTES = 12 << 10
"""So that a listing of all resources fits in one message."""


class ProcessResource:
    """A process that outlives its client. Call `start`, and then add it to the registry.

    Attributes:
        ref: Its name and id.
        stdin: Takes its input.
        tails: The end of each stream of its output.
    """

    kind = wire.RESOURCE_KIND_PROCESS

    def __init__(
        self, operation: wire.Operation, asked: wire.OpenProcess, registry: ResourceRegistry
    ) -> None:
        self._context = registry.context
        self._loop = asyncio.get_running_loop()
        # Copies, since a part of the operation would keep all of it in memory.
        self.ref = wire.ResourceRef(name=asked.ref.name, id=asked.ref.id)
        self._command = _for_listing(asked.command, self._context.path(asked.command.cwd))
        self._user = operation.user
        self._child: ChildProcess | None = None
        self._end: wire.CommandResult | None = None
        self._readers: list[PipeReader] = []
        self._waiters: set[asyncio.Future[None]] = set()
        self.stdin = InputQueue(None)
        self.tails = {stream: OutputTail(registry.output_budget) for stream in STREAMS}

    @property
    def ended(self) -> bool:
        """Whether the process has ended, and all its output is in the tails."""
        return self._end is not None

    def start(self, argv: list[str], options: SpawnOptions) -> None:
        """Start the process. If it cannot start, the resource has ended, and says why."""
        if options.cwd == self._context.workdir and not os.path.isdir(options.cwd):
            self._context.make_workdir()
        try:
            child = self._child = self._spawn(argv, options)
        except OSError as error:
            self._end = wire.CommandResult()
            record_spawn_error(self._end, error)
            return
        self.stdin = InputQueue(child.stdin)
        for stream, descriptor in zip(STREAMS, (child.stdout, child.stderr), strict=True):
            if descriptor is not None:
                self._readers.append(PipeReader(descriptor, partial(self._keep, stream), self.tails[stream]))

    async def supervise(self) -> None:
        """Wait for the process to end. At its timeout, or if this is cancelled, kill its whole tree."""
        if (child := self._child) is None:
            return
        end, began, before = wire.CommandResult(), self._loop.time(), self._context.cgroup.limit_hits()
        try:
            if not await child.ends_within(self._command.timeout_seconds or math.inf):
                end.timed_out = True
                await self._context.processes.kill(child)
        except asyncio.CancelledError:
            end.cancelled = not end.timed_out and child.status is None
            await self._context.processes.kill(child)
        self._release()
        record_exit(end, child)
        after = self._context.cgroup.limit_hits()
        end.out_of_memory = after.memory > before.memory
        end.out_of_processes = after.processes > before.processes
        end.stdout_bytes, end.stderr_bytes = (tail.size for tail in self.tails.values())
        end.duration_seconds = self._loop.time() - began
        self._end = end
        self._wake()
        await stop([reader.resuming for reader in self._readers if reader.resuming])

    def discard(self) -> None:
        """Give the memory of its output back to the budget."""
        for tail in self.tails.values():
            tail.leave_budget()

    def describe(self) -> wire.Resource:
        """Return its state, and what it was opened with."""
        resource = wire.Resource(command=self._command, user=self._user)
        self.report(resource)
        return resource

    def report(self, resource: wire.Resource) -> None:
        """Fill in its state."""
        resource.ref.CopyFrom(self.ref)
        resource.kind = self.kind
        resource.pid = self._child.pid if self._child else 0
        resource.stdin_open = self.stdin.is_open
        resource.written.stdout, resource.written.stderr = (tail.size for tail in self.tails.values())
        if self._end:
            resource.end.CopyFrom(self._end)

    async def write(self, data: bytes, *, end: bool = False, answers: int = 0) -> None:
        """Take input, waiting while earlier input is unread. With `end`, close stdin after it."""
        await self.stdin.write(data, end=end)

    def send_signal(self, number: int) -> None:
        """Send a signal to its process group, if it is running."""
        if self._child and self._child.status is None:
            with suppress(ProcessLookupError):
                os.killpg(self._signalled_group(self._child), number)

    async def wait_until(self, is_ready: Callable[[], bool], seconds: float) -> bool:
        """Wait this long for output to make `is_ready` true, or for the end. False if neither came."""
        deadline = self._loop.time() + seconds
        while not (self.ended or is_ready()):
            if self._loop.time() >= deadline:
                return False
            self._waiters.add(waiter := self._loop.create_future())
            timer = self._loop.call_at(deadline, self._wake) if deadline < math.inf else None
            try:
                await waiter
            finally:
                self._waiters.discard(waiter)
                if timer:
                    timer.cancel()
        return True

    def _spawn(self, argv: list[str], options: SpawnOptions) -> ChildProcess:
        return options.spawn(self._context.processes, argv)

    def _signalled_group(self, child: ChildProcess) -> int:
        return child.pid

    def _keep(self, stream: wire.Stream.ValueType, data: bytes) -> None:
        self.tails[stream].append(data)
        self._wake()

    def _release(self) -> None:
        """Take the last of the output, and close stdin."""
        for reader in self._readers:
            reader.finish()
        self.stdin.close()

    def _wake(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)


def _for_listing(command: wire.Command, cwd: str) -> wire.Command:
    listed = wire.Command()
    listed.CopyFrom(command)
    listed.cwd = cwd[:1024]
    if listed.ByteSize() > _LISTED_COMMAND_BYTES:
        listed.ClearField("env")
    if listed.ByteSize() > _LISTED_COMMAND_BYTES:
        listed.script = (command.script or " ".join(command.argv.arguments))[:1024]
    return wire.Command.FromString(listed.SerializeToString())  # A message frees nothing that it has held.
