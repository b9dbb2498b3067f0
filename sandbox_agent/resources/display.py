"""Keeps the screen of a terminal that no host follows, for the DriveTerminal operation.

The host would have to keep the same state between calls, and spend its own time on hostile output.
"""

import asyncio
import math
from collections.abc import Callable
from functools import partial

from sandbox_agent.resources.tail import OutputTail
from sandbox_agent.shared.files import worker
from sandbox_agent.shared.resources import MAX_ANSWERS, MAX_SCREEN_CHARACTERS
from sandbox_agent.shared.screen import Screen
from sandbox_agent.shared.tasks import stop
from sandbox_agent.wire import sandbox_pb2 as wire

_SCROLLED_LINES = 90
_INLINE_BYTES = 512
"""More output than this is drawn on a thread."""
_STEP_BYTES = 64 << 10
_READER = -1
"""No host can choose this id."""


class Display:
    """Draws all of a terminal's output, and holds the program up rather than miss any.

    Args:
        output: The terminal's output, of which what is still kept is drawn first.
        size: Returns the terminal's columns and rows.
        answer: Called with the answer to each query, and the offset at which that ends.
    """

    def __init__(
        self, output: OutputTail, size: Callable[[], tuple[int, int]], answer: Callable[[bytes, int], None]
    ) -> None:
        self._output = output
        self._size = size
        self._answer = answer
        self._screen = Screen(*size(), history=_SCROLLED_LINES)
        self._drawing: asyncio.Task[None] | None = None
        self._in_use = asyncio.Lock()
        self._drawn = 0
        self._rows_seen = 0
        self.shown = 0
        """The offset up to which `show` has returned the output."""
        output.claim(_READER, 0, math.inf)
        self.update()

    @property
    def is_behind(self) -> bool:
        """Whether some output has yet to be drawn."""
        return self._drawing is not None and not self._drawing.done()

    def update(self) -> None:
        """Begin to draw new output."""
        if not self.is_behind:
            self._drawing = asyncio.create_task(self._draw())

    async def catch_up(self, seconds: float | None) -> None:
        """Wait at most this long for all output to be drawn."""
        if self._drawing and self.is_behind:
            await asyncio.wait([self._drawing], timeout=seconds)

    async def show(self, view: wire.ScreenView) -> None:
        """Fill in the screen, under the lines that have scrolled off it and that no earlier call showed."""
        async with self._in_use:
            screen = self._screen
            scrolled = [] if screen.is_alternate else list(screen.scrolled_off)
            if len(scrolled) == _SCROLLED_LINES:
                scrolled[0] = "[... earlier lines scrolled off ...]"
            else:
                del scrolled[: self._rows_seen]
            view.text = "\n".join([*scrolled, screen.text()])[-MAX_SCREEN_CHARACTERS:]
            view.is_alternate, view.has_news = screen.is_alternate, self._drawn > self.shown
            view.column, view.row = screen.cursor
            self.shown = self._drawn
            if not screen.is_alternate:
                screen.scrolled_off.clear()
                self._rows_seen = view.row

    async def aclose(self) -> None:
        """Stop drawing."""
        await stop([self._drawing] if self._drawing else [])

    async def _draw(self) -> None:
        while self._drawn < self._output.size:
            start, data = self._output.read(self._drawn, _STEP_BYTES)
            async with self._in_use:
                self._screen.resize(*self._size())
                answers = await self._feed(data)
                self._drawn = start + len(data)
            self._output.claim(_READER, self._drawn, math.inf)
            for end, answer in answers[-MAX_ANSWERS:]:
                self._answer(answer, start + end)

    async def _feed(self, data: bytes) -> list[tuple[int, bytes]]:
        if len(data) > _INLINE_BYTES:
            try:
                return await worker.call(partial(self._screen.feed, data))
            except OSError:  # No thread can start.
                await asyncio.sleep(0)
        return self._screen.feed(data)
