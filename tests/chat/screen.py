"""Runs the command in a terminal emulator, so that tests see what a person would."""

import codecs
import fcntl
import re
import struct
import termios

import pyte

ENTER, CTRL_C, CTRL_D, CTRL_U, UP, ALT_ENTER = "\r", "\x03", "\x04", "\x15", "\x1b[A", "\x1b\r"


class Screen:
    def __init__(self, terminal):
        self.terminal = terminal
        self.emulated = pyte.HistoryScreen(120, 30, history=10_000)
        self._stream = pyte.Stream(self.emulated)
        self._decoder = codecs.getincrementaldecoder("utf-8")()
        self._fed = 0
        self.type = terminal.type

    @property
    def text(self):
        """What has scrolled off the top, and what is in sight."""
        width = range(self.emulated.columns)
        scrolled = ["".join(line[x].data for x in width) for line in self.emulated.history.top]
        return "\n".join(line.rstrip() for line in [*scrolled, *self.emulated.display]).rstrip()

    def expect(self, pattern):
        while not (match := re.search(pattern, self.text, re.MULTILINE)):
            assert self.terminal.read(), f"The command ended without showing {pattern!r}:\n{self.text}"
            self._feed(self.terminal.raw.rfind(b"\x1b[?2026l"))
        return match

    def enter(self, line):
        self.type(line + ENTER)

    def resize(self, columns):
        self.emulated.resize(30, columns)
        fcntl.ioctl(self.terminal.descriptor, termios.TIOCSWINSZ, struct.pack("HHHH", 30, columns, 0, 0))

    def wait(self):
        status = self.terminal.wait()
        self._feed(len(self.terminal.raw))
        return status

    def _feed(self, end):
        """Callers stop at the end of a frame, so that no test looks at half of one."""
        if end > self._fed:
            self._stream.feed(self._decoder.decode(self.terminal.raw[self._fed : end]))
            self._fed = end
