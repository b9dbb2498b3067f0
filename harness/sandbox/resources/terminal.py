"""`Terminal`, the handle on a program that runs on a pseudo-terminal."""

import asyncio
import math
import re
from typing import TYPE_CHECKING

from harness.concurrency import in_thread, to_completion
from harness.errors import UsageError
from harness.sandbox.commands import input_bytes
from harness.sandbox.errors import NoMatchError
from harness.sandbox.resources.connection import POLL_SECONDS, ProcessConnection
from harness.sandbox.resources.process import NamedProcess
from harness.text import harmless
from sandbox_agent.shared.resources import MAX_ANSWERS, MAX_INPUT_BYTES, MAX_TERMINAL_SIDE, is_valid_size
from sandbox_agent.wire import sandbox_pb2 as wire

if TYPE_CHECKING:
    from sandbox_agent.shared.screen import Screen

_INLINE_BYTES = 512
"""More output than this is rendered in a thread."""
_STEP_BYTES = 64 << 10
"""A cancellation waits for at most this much to be rendered."""


def terminal_size(columns: int, rows: int) -> wire.TerminalSize:
    """Return a size for the wire. Raises UsageError if no terminal can have it."""
    try:
        if is_valid_size(size := wire.TerminalSize(columns=columns, rows=rows)):
            return size
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"A terminal has 1 to {MAX_TERMINAL_SIDE:,} columns and rows; got {columns!r} by {rows!r}."
    )


class Terminal(NamedProcess):
    """A program on a pseudo-terminal, from `Sandbox.terminal`. What is written to it is typed.

    `stdout` gives its raw bytes, escape sequences included. `screen` and `wait_for` render them, and answer
    the program's queries, such as for the cursor's position. Either way of reading leaves the other whole,
    and nothing is rendered until one of those two is called.
    """

    def __init__(self, connection: ProcessConnection, reader: int) -> None:
        super().__init__(connection, reader)
        self._screen: Screen | None = None
        self._rendered = 0
        self._rendering = asyncio.Lock()

    @property
    def size(self) -> tuple[int, int]:
        """Its columns and rows, as last heard."""
        size = self._connection.state.terminal
        return size.columns, size.rows

    async def exchange(self, keys: bytes | str) -> bytes:
        """Type keys and return the next chunk of `stdout`, in one round trip. Returns b"" at the end."""
        if len(data := input_bytes(keys)) > MAX_INPUT_BYTES or self.stdout._turn.locked():
            await self.write(data)
            data = b""
        return await self.stdout._exchange(data)

    async def resize(self, columns: int, rows: int) -> None:
        """Change the size. The program gets SIGWINCH.

        Raises:
            UsageError: A side is not between 1 and 1,000.
        """
        size = terminal_size(columns, rows)
        if self._screen:
            await self._render(0)
        await self._connection.use(wire.UseProcess(resize=size))

    async def screen(self) -> str:
        """Return what the terminal shows now, as lines with no blanks at their ends, and no colours."""
        screen = await self._render(0)
        async with self._rendering:
            return screen.text()

    async def wait_for(self, pattern: str | re.Pattern[str], *, timeout: float | None = 30) -> re.Match[str]:
        """Wait until the screen shows a match for a regular expression.

        Args:
            pattern: In a string, `^` and `$` match at each line. It may match the blanks before the cursor.
            timeout: Seconds to wait. None: for as long as the program runs.

        Returns:
            The match, whose `string` is the screen.

        Raises:
            NoMatchError: The time passed, or the program ended. It is a `TimeoutError`, and shows the screen.
        """
        try:
            wanted = re.compile(pattern, re.MULTILINE) if isinstance(pattern, str) else pattern
        except re.error as error:
            raise UsageError(f"{pattern!r} is not a regular expression: {error}.") from None
        clock = asyncio.get_running_loop().time
        deadline, wait = clock() + (math.inf if timeout is None else timeout), 0.0
        while True:
            was_done = self.done
            screen = await self._render(wait)
            async with self._rendering:
                text = screen.text()
                if match := wanted.search(text) or wanted.search(screen.text(to_cursor=True)):
                    return match
            if was_done or not (wait := min(POLL_SECONDS, deadline - clock())) > 0:
                why = "before the program ended" if self.done else f"within {timeout:g} seconds"
                raise NoMatchError(f"Nothing matched {wanted.pattern!r} {why}. The screen:\n{harmless(text)}")

    async def _wait_a_while(self) -> None:
        await (self._render(POLL_SECONDS) if self._screen else super()._wait_a_while())

    async def _render(self, wait: float) -> "Screen":
        """Bring the screen up to date, waiting this long for new output."""
        from sandbox_agent.shared.screen import Screen

        self._screen = screen = self._screen or Screen(*self.size)
        self.stdout._release_if_unread()
        if self._connection.is_closed and self.done:
            return screen
        resource = await self._connection.use(
            wire.UseProcess(stdout_offset=self._rendered, wait_seconds=wait)
        )
        if (
            resource.output
            and (output := resource.output[0]).offset + len(output.data) < resource.written.stdout
        ):
            await self._feed(screen, output)  # The sandbox keeps a little more than one read returns.
            resource = await self._connection.use(wire.UseProcess(stdout_offset=self._rendered))
        await self._feed(screen, resource.output[0] if resource.output else wire.Output())
        return screen

    async def _feed(self, screen: "Screen", output: wire.Output) -> None:
        async with self._rendering:
            screen.resize(*self.size)
            end = output.offset + len(output.data)
            while (start := max(output.offset, self._rendered)) < end:  # Another task may have fed some.
                data = output.data[start - output.offset :][:_STEP_BYTES]
                self._rendered = start + len(data)
                is_short = len(data) <= _INLINE_BYTES
                answers = screen.feed(data) if is_short else await to_completion(in_thread(screen.feed, data))
                for query_end, answer in answers[-MAX_ANSWERS:]:
                    operation = self._connection.operation(answer)
                    operation.use_process.answers = start + query_end
                    self._connection.client.send(operation)
