"""`TerminalResource`: a named process that leads a session on a pseudo-terminal."""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from sandbox_agent.operations.command.spawning import SpawnOptions
from sandbox_agent.process.child import ChildProcess
from sandbox_agent.process.pipes import READ_BYTES
from sandbox_agent.process.pseudo_terminal import Activity, PseudoTerminal
from sandbox_agent.resources.process import ProcessResource
from sandbox_agent.resources.registry import ResourceRegistry
from sandbox_agent.wire import sandbox_pb2 as wire

if TYPE_CHECKING:
    from sandbox_agent.resources.display import Display

_LAST_READS = 64
"""Enough to empty a terminal's buffers, and few enough that a child cannot prolong the end by printing."""


class TerminalResource(ProcessResource):
    """A process on a terminal.

    Attributes:
        output: The end of all that it has printed.
    """

    kind = wire.RESOURCE_KIND_TERMINAL

    def __init__(
        self, operation: wire.Operation, asked: wire.OpenProcess, registry: ResourceRegistry
    ) -> None:
        super().__init__(operation, asked, registry)
        self._columns, self._rows = asked.terminal.columns, asked.terminal.rows
        self._device: PseudoTerminal | None = None
        self._typed_at = 0
        self._answered = 0
        self._display: Display | None = None
        self.output = self.tails[wire.STREAM_STDOUT]

    def display(self) -> "Display":
        """Return its screen, which the agent draws from the first call on."""
        from sandbox_agent.resources.display import Display

        self._display = self._display or Display(
            self.output, lambda: (self._columns, self._rows), self._answer
        )
        return self._display

    async def supervise(self) -> None:
        """Wait for the process to end, and then for the last of its output to be drawn."""
        try:
            await super().supervise()
            if self._display and self._end and not self._end.cancelled:
                await self._display.catch_up(None)
        finally:
            if self._display:
                await self._display.aclose()

    def report(self, resource: wire.Resource) -> None:
        """Fill in its state and its size."""
        super().report(resource)
        resource.terminal.columns, resource.terminal.rows = self._columns, self._rows

    def resize(self, size: wire.TerminalSize) -> None:
        """Change its size, which sends SIGWINCH to the foreground group."""
        if self._device:
            self._columns, self._rows = size.columns, size.rows
            self._device.resize(size.columns, size.rows)

    async def write(self, data: bytes, *, end: bool = False, answers: int = 0) -> None:
        """Type the input. If it `answers` the query that ends at this offset, only if that is awaited."""
        if answers:
            self._answer(data, answers)
        else:
            self._expire_queries()
            self._typed_at = self.output.size
            await self.stdin.write(data)

    def activity(self) -> Activity:
        """What its processes are doing now."""
        if not (self._child and self._device):
            return Activity.UNKNOWN
        return self._device.activity(self._child.pid)

    def _spawn(self, argv: list[str], options: SpawnOptions) -> ChildProcess:
        with options.user.impersonate():
            device = PseudoTerminal(self._columns, self._rows)
        try:
            child = self._context.processes.spawn(
                argv, user=options.user, cwd=options.cwd, env=dict(options.env), terminal=device
            )
        except BaseException:
            device.close()
            raise
        self._device = device
        return child

    def _signalled_group(self, child: ChildProcess) -> int:
        return (self._device and self._device.foreground_group()) or child.pid

    def _keep(self, stream: wire.Stream.ValueType, data: bytes) -> None:
        super()._keep(stream, data)
        if self._display:
            self._display.update()

    def _answer(self, answer: bytes, query_end: int) -> None:
        self._expire_queries()
        if query_end > self._answered and not self.stdin.is_blocked:
            self._answered = query_end
            self.stdin.put(answer)

    def _expire_queries(self) -> None:
        """A program that has printed since it got other input would read a late answer as keys."""
        if self.output.size > self._typed_at:
            self._answered = max(self._answered, self._typed_at)

    def _release(self) -> None:
        assert self._device
        with suppress(OSError):  # A terminal does not say how much waits in it, as a pipe does.
            for _ in range(_LAST_READS):
                self._keep(wire.STREAM_STDOUT, os.read(self._device.master, READ_BYTES))
        super()._release()
        self._device.close()
        self._device = None
