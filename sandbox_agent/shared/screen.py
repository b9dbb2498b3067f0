"""`Screen`: turns a terminal's output into the text that a person would see. No I/O happens here.

pyte keeps the grid. It knows a VT220, and raises or prints parts of sequences that it does not know. So the
output is split here, pyte gets only what moves text, and what xterm's programs also rely on is added.
"""

import codecs
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar

import pyte
from pyte.charsets import LAT1_MAP
from pyte.modes import DECAWM, IRM
from pyte.screens import Char, Margins, wcwidth

_SEQUENCE = re.compile(
    rb"""\x1b(?: \[ [0-?]*+ [ -/]*+ (?:[@-~]|(?P<cut>\Z))?
               | [\]PX^_] [^\x07\x1b]*+ (?:\x07|\x1b\\|(?P<cut_string>\x1b?\Z))?
               | [ -/]*+ (?:[0-~]|(?P<cut_short>\Z))? )""",
    re.VERBOSE,
)
_MOVES_TEXT = re.compile(rb"\x1b(?:\[\??[\d;]{0,64}[@A-HJ-MPSTX`a-hlnrsu]|[78DEHMc]|[()][0B])")
_IGNORED_CONTROLS = re.compile(r"[\x00-\x07\x10-\x1f\x7f-\x9f]")
_ALTERNATE_SCREEN = {47, 1047, 1049}
_LONGEST_SEQUENCE = 4096
_CELL_CHARACTERS = 8
_ascii_cell = cache(Char)


class Screen:
    """An xterm's screen, as text. Whatever it is fed, its memory is bounded and it raises nothing.

    Args:
        columns: Its width.
        rows: Its height.
        history: How many of the lines that scroll off the top are kept.

    Attributes:
        scrolled_off: Those lines, oldest first.
    """

    def __init__(self, columns: int, rows: int, *, history: int = 0) -> None:
        self.scrolled_off: deque[str] = deque(maxlen=history)
        self._grid = _Grid(columns, rows, self.scrolled_off)
        self._parser = _Parser(self._grid)
        self._parser.use_utf8 = False  # Or it would ignore the character set that draws boxes.
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._unfinished = b""

    @property
    def cursor(self) -> tuple[int, int]:
        """The cursor's column and row, counted from zero."""
        return min(self._grid.cursor.x, self._grid.columns - 1), self._grid.cursor.y

    @property
    def is_alternate(self) -> bool:
        """Whether a full-screen program has put its own screen in place of the usual one."""
        return self._grid.usual is not None

    def text(self, *, to_cursor: bool = False) -> str:
        """The rows, without trailing blanks. With `to_cursor`, those before the cursor are kept."""
        rows = [self._grid.row(y) for y in range(self._grid.lines)]
        if to_cursor:
            x, y = self.cursor
            rows[y] = max(rows[y], self._grid.cells(y, x), key=len)
        return "\n".join(rows).rstrip("\n")

    def resize(self, columns: int, rows: int) -> None:
        """Change the size. Rows go from the top only if the cursor would otherwise be below the last."""
        if (columns, rows) != (self._grid.columns, self._grid.lines):
            self._grid.fit(columns, rows)

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        """Take the next output. Returns the answer to each query in it, with the index at which that ends."""
        carried, data, self._unfinished = len(self._unfinished), self._unfinished + data, b""
        answers, text, position = [], [], 0
        for found in _SEQUENCE.finditer(data):
            text.append(data[position : found.start()])
            position = found.end()
            if found.lastgroup:
                self._unfinished = _shortened(found[0])
            elif _MOVES_TEXT.fullmatch(found[0]):
                self._print(b"".join(text))
                text.clear()
                # How pyte meets parameters that it does not expect.
                with suppress(TypeError, UnboundLocalError, AssertionError):
                    self._parser.feed(found[0].decode())
                if answer := self._grid.take_answer():
                    answers.append((position - carried, answer))
        self._print(b"".join([*text, data[position:]]))
        return answers

    def _print(self, data: bytes) -> None:
        text = _IGNORED_CONTROLS.sub("", self._decode(data))
        # Lines that would scroll out of sight are not drawn, which is what makes a flood cheap.
        shown = 2 * self._grid.lines + (self.scrolled_off.maxlen or 0)
        if len(lines := text.rsplit("\r\n", shown + 1)) > shown + 1 and self._grid.margins is None:
            text = text[len(lines[0]) :]
        self._parser.feed(text)


def _shortened(sequence: bytes) -> bytes:
    """An unfinished sequence, without the middle of a long one: that is a title or a picture."""
    return sequence if len(sequence) <= _LONGEST_SEQUENCE else sequence[:128] + sequence[-1:]


class _Parser(pyte.Stream):
    csi: ClassVar[Mapping[str, str]] = {  # type: ignore[assignment, misc]
        **pyte.Stream.csi,
        "S": "scroll_up",
        "T": "scroll_down",
        "b": "repeat",
        "`": "cursor_to_column",
        "s": "save_position",
        "u": "restore_position",
    }


class _Grid(pyte.Screen):
    """pyte's screen, with xterm's alternate screen, scrolling and repetition."""

    def __init__(self, columns: int, rows: int, scrolled_off: deque[str]) -> None:
        super().__init__(columns, rows)
        self.usual: tuple[dict[int, Any], int, int] | None = None
        """While the alternate screen shows: the usual one's rows and cursor."""
        self._scrolled_off = scrolled_off
        self._answer = ""
        self._last = " "

    def cells(self, y: int, count: int) -> str:
        line = self.buffer[y]
        return "".join(line[x].data for x in range(count))

    def row(self, y: int) -> str:
        return self.cells(y, min(self.columns, max(self.buffer[y], default=-1) + 1)).rstrip(" ")

    def take_answer(self) -> bytes:
        answer, self._answer = self._answer, ""
        return answer.encode()

    def write_process_input(self, data: str) -> None:
        self._answer = data

    def fit(self, columns: int, rows: int) -> None:
        self.margins = None
        if (excess := self.cursor.y + 1 - rows) > 0:
            self.scroll_up(excess)
        for y in range(rows, self.lines):
            self.buffer.pop(y, None)
        self.lines = rows
        self.resize(rows, columns)
        self.tabstops = set(range(8, columns, 8))
        self.ensure_hbounds()
        self.ensure_vbounds()

    def draw(self, data: str) -> None:
        self._last = data[-1:]
        charset = self.g1_charset if self.charset else self.g0_charset
        if data.isascii() and charset is LAT1_MAP and DECAWM in self.mode and IRM not in self.mode:
            self._draw_plain(data)
        else:
            self._draw_each(data)

    def _draw_plain(self, data: str) -> None:
        """Draw a row at a time. pyte makes a new cell for each character, which is slow."""
        drawn = 0
        while drawn < len(data):
            if self.cursor.x >= self.columns:
                self.carriage_return()
                self.linefeed()
            part = data[drawn : drawn + self.columns - self.cursor.x]
            self.buffer[self.cursor.y].update(enumerate(map(_ascii_cell, part), self.cursor.x))
            self.cursor.x += len(part)
            drawn += len(part)

    def _draw_each(self, data: str) -> None:
        # pyte drops all that follows a joiner, and lets marks pile up on one cell.
        line = self.buffer
        for character in data:
            if (width := wcwidth(character)) > 0:
                if width == 2 and self.cursor.x == self.columns - 1 and DECAWM in self.mode:
                    self.cursor.x += 1  # It does not fit, so it goes on the next row.
                super().draw(character)
            elif (
                self.cursor.x
                and len((cell := line[self.cursor.y][self.cursor.x - 1]).data) < _CELL_CHARACTERS
            ):
                line[self.cursor.y][self.cursor.x - 1] = cell._replace(data=cell.data + character)

    def repeat(self, count: int) -> None:
        self.draw(self._last * min(count or 1, self.columns))

    def index(self) -> None:
        if self._scrolled_off.maxlen and self.cursor.y == self.lines - 1 and self.usual is None:
            self._scrolled_off.append(self.row(0))
        super().index()

    def scroll_up(self, count: int) -> None:
        x, y, self.cursor.y = self.cursor.x, self.cursor.y, (self.margins or Margins(0, 0)).top
        self.delete_lines(count)
        self.cursor.x, self.cursor.y = x, y

    def scroll_down(self, count: int) -> None:
        x, y, self.cursor.y = self.cursor.x, self.cursor.y, (self.margins or Margins(0, 0)).top
        self.insert_lines(count)
        self.cursor.x, self.cursor.y = x, y

    def delete_lines(self, count: int | None = None) -> None:
        for y in range(self.lines):
            self.buffer[y]  # pyte moves only rows that exist, so a blank one would not replace another.
        super().delete_lines(count)

    def erase_in_display(self, how: int = 0, *args: Any, **kwargs: Any) -> None:
        if how == 2:
            self.buffer.clear()
        elif how < 2:  # 3 erases only the lines that have scrolled off.
            super().erase_in_display(how)

    def save_cursor(self) -> None:
        self.savepoints.clear()  # xterm has one, which lasts. pyte has a stack.
        super().save_cursor()

    def restore_cursor(self) -> None:
        super().restore_cursor()
        self.save_cursor()

    def save_position(self, _: int) -> None:
        self.save_cursor()

    def restore_position(self, _: int) -> None:
        self.restore_cursor()

    def reset(self) -> None:
        super().reset()
        self.usual = None

    def set_mode(self, *modes: int, **kwargs: Any) -> None:
        if kwargs.get("private") and _ALTERNATE_SCREEN.intersection(modes) and self.usual is None:
            self.usual = (dict(self.buffer), self.cursor.x, self.cursor.y)
            self.buffer.clear()
        super().set_mode(*_layout_modes(modes, kwargs), **kwargs)

    def reset_mode(self, *modes: int, **kwargs: Any) -> None:
        if kwargs.get("private") and _ALTERNATE_SCREEN.intersection(modes):
            # If the switch came before the output that was fed, the usual screen is unknown.
            rows, self.cursor.x, self.cursor.y = self.usual or ({}, 0, 0)
            self.usual = None
            self.buffer.clear()
            self.buffer.update(rows)
            self.ensure_hbounds()
            self.ensure_vbounds()
        super().reset_mode(*_layout_modes(modes, kwargs), **kwargs)


def _layout_modes(modes: tuple[int, ...], kwargs: Mapping[str, Any]) -> set[int]:
    """The modes that say where text goes: origin and wrapping, or insertion and new lines."""
    return ({6, 7} if kwargs.get("private") else {4, 20}).intersection(modes)
