"""All that the command line prints passes through here, where it is made harmless and then coloured."""

import asyncio
import json
import os
import select
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal

from harness.errors import UsageError
from harness.text import harmless

Style = Literal["bold", "dim", "red", "green", "yellow", "cyan"]
Span = str | tuple[Style, str]
Line = Sequence[Span]

CHECK_STYLES: dict[str, Style] = {"works": "green", "limited": "yellow", "fails": "red", "skipped": "dim"}
"""For the findings of `farhand doctor` and `farhand image check`."""
_CODES: dict[Style, int] = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


def render(line: Line, colour: bool) -> str:
    """The only escape sequences in the result are those of the styles."""
    return "".join(_render(span, colour) for span in line)


def _render(span: Span, colour: bool) -> str:
    if isinstance(span, str):
        return harmless(span)
    style, text = span
    return f"\x1b[{_CODES[style]}m{harmless(text)}\x1b[0m" if colour and text else harmless(text)


class OutputStream:
    """Looks `sys.stdout` or `sys.stderr` up at each write, so that a live display can stand in for it."""

    def __init__(self, name: Literal["stdout", "stderr"], descriptor: int) -> None:
        self.name = name
        self.descriptor = descriptor

    @property
    def is_terminal(self) -> bool:
        return os.isatty(self.descriptor)

    @property
    def can_redraw(self) -> bool:
        return self.is_terminal and os.environ.get("TERM") not in ("dumb", "unknown")

    @property
    def has_colour(self) -> bool:
        return self.can_redraw and not os.environ.get("NO_COLOR")

    def print(self, *spans: Span) -> None:
        self.print_lines([spans])

    def print_lines(self, lines: Iterable[Line]) -> None:
        colour = self.has_colour
        self._write("".join(render(line, colour) + "\n" for line in lines))

    def print_json(self, value: object) -> None:
        """One line of ASCII, which no terminal obeys and no reader splits."""
        self._write(json.dumps(value) + "\n")

    def print_table(self, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
        """Cells must hold no line break."""
        cells = [header, *rows]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        first, *rest = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
        self.print_lines([[("bold", first)], ["\n".join(rest)]] if rest else [[("bold", first)]])

    def write_bytes(self, data: bytes) -> None:
        """Exactly these bytes, so never at a terminal if they are untrusted."""
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self.descriptor, rest) :]
            except BlockingIOError:  # Some parents, such as Node, hand down a pipe that does not block.
                select.select([], [self.descriptor], [])

    def _write(self, text: str) -> None:
        file = getattr(sys, self.name)
        if file is None or not text:
            return
        encoding = file.encoding or "utf-8"
        try:
            file.write(text.encode(encoding, "replace").decode(encoding))
            file.flush()
        except OSError:
            # Or else Python's own flush at exit would complain again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.descriptor)
            if self.name == "stdout":
                raise


stdout = OutputStream("stdout", 1)
stderr = OutputStream("stderr", 2)


def note(text: str) -> None:
    stderr.print(("dim", text))


def warn(text: str) -> None:
    stderr.print(("yellow", "warning: "), text)


def error(text: str) -> None:
    stderr.print(("red", "error: "), text)


async def read_stdin(size: int) -> bytes:
    """Wait for input without blocking the event loop, and return at most `size` bytes. Empty at its end."""
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    # A regular file cannot be waited for, and need not be.
    with suppress(PermissionError):
        loop.add_reader(0, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(0)
    return os.read(0, size)


def piped_text() -> str | None:
    """All of stdin, unless it is a terminal."""
    if sys.stdin is None or sys.stdin.isatty():
        return None
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError("The text on stdin is not UTF-8. Save it with that encoding.") from None
