"""`SessionOutput`: what a session's terminal has printed, up to each prompt or expected text. No I/O."""

import re
import secrets
from collections.abc import Sequence
from typing import NamedTuple

KEPT_BYTES = 8 << 20
"""Of one command's output, at least this much of the start and of the end."""
PROMPT_NAME = "SHELLPS1PREFIX"
"""What SWE-ReX's own sessions report as the text that was matched, at a prompt."""

_PROMPT_BYTES = 64
_ESCAPE_SEQUENCE = re.compile(rb"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*[0-~])")


class SessionReply(NamedTuple):
    """The text before a match, and what was matched. Only a prompt has an exit code."""

    text: str
    matched: str
    exit_code: int | None


class SessionOutput:
    """Holds unread output. The prompt shows the number of the latest command, and its exit code."""

    def __init__(self) -> None:
        mark = secrets.token_hex(8)
        self.prompt = f"{mark}:${{__farhand_number-}}:$?:"
        """The value for PS1. Printed unexpanded, it does not pass for a prompt."""
        self._prompts = re.compile(rf"{mark}:(\d{{0,18}}):(\d{{1,3}}):".encode())
        self._unread = bytearray()
        self._searched = 0

    def append(self, data: bytes) -> None:
        """Add output. The middle of a flood is dropped."""
        if len(self._unread) > 3 * KEPT_BYTES:
            self._unread[KEPT_BYTES:-KEPT_BYTES] = b"\n[Much output is left out here.]\n"
            self._searched = 0
        self._unread += data

    def take(self, expect: Sequence[str], number: int | None) -> SessionReply | None:
        """Remove and return the output up to the first match, or return None if nothing matches yet.

        Args:
            expect: Regular expressions.
            number: Only the prompt after the command of this number matches. None: any prompt.
        """
        prompts = self._prompts.finditer(self._unread, self._searched)
        prompt = next((each for each in prompts if number is None or each[1] == b"%d" % number), None)
        del prompts  # It keeps the buffer from changing its size.
        found = [(match, text) for text in expect if (match := re.search(text.encode(), self._unread, re.S))]
        if prompt:
            found.append((prompt, PROMPT_NAME))
        if not found:
            self._searched = max(0, len(self._unread) - _PROMPT_BYTES)
            return None
        first, matched = min(found, key=lambda each: each[0].start())
        exit_code = int(first[2]) if first is prompt else None
        data = _ESCAPE_SEQUENCE.sub(b"", self._prompts.sub(b"", self._unread[: first.start()]))
        del self._unread[: first.end()]
        self._searched = 0
        return SessionReply(data.decode(errors="backslashreplace").replace("\r\n", "\n"), matched, exit_code)
