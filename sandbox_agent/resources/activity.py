"""Watches a tree of processes, to tell when an entrypoint has done its set-up."""

import os
import time
from contextlib import suppress

from sandbox_agent.process.tags import ProcessTags

_SHELLS = frozenset({b"sh", b"ash", b"bash", b"dash", b"ksh", b"zsh"})


class TreeActivity:
    """What the processes with one tag were doing at the last `look`.

    Attributes:
        has_shell: One of them is a shell, so a script may have more to do.
        has_sleep: One of them is a `sleep` that will end.
        idle_seconds: For how long they have been the same processes, and all asleep.
    """

    def __init__(self, tags: ProcessTags) -> None:
        self._tags = tags
        self._pids: set[int] = set()
        self._busy_at = time.monotonic()
        self.has_shell = self.has_sleep = False
        self.idle_seconds = 0.0

    def look(self, tag: int) -> None:
        """Update the attributes."""
        found, now = list(self._tags.find(range(tag, tag + 1))), time.monotonic()
        pids = {process.pid for process in found}
        if not pids or pids != self._pids or not all(process.is_asleep for process in found):
            self._pids, self._busy_at = pids, now
        commands = [(os.path.basename(program), rest) for program, _, rest in map(_command_line, pids)]
        self.has_shell = any(name in _SHELLS for name, _ in commands)
        self.has_sleep = any(name == b"sleep" and not rest.startswith(b"inf") for name, rest in commands)
        self.idle_seconds = now - self._busy_at


def _command_line(pid: int) -> tuple[bytes, bytes, bytes]:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read(4096).partition(b"\0")
    return b"", b"", b""
