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
        unchanged_seconds: For how long they have been the same processes.
        idle_seconds: For how long they have also all been asleep.
    """

    def __init__(self, tags: ProcessTags) -> None:
        self._tags = tags
        self._pids: set[int] = set()
        self._changed_at = self._busy_at = time.monotonic()
        self.has_shell = False
        self.unchanged_seconds = self.idle_seconds = 0.0

    def look(self, tag: int) -> None:
        """Update the attributes."""
        found, now = list(self._tags.find(range(tag, tag + 1))), time.monotonic()
        pids = {process.pid for process in found}
        if pids != self._pids:
            self._pids, self._changed_at = pids, now
        if not pids or not all(process.is_asleep for process in found):
            self._busy_at = now
        self.has_shell = any(map(_is_shell, pids))
        self.unchanged_seconds = now - self._changed_at
        self.idle_seconds = now - max(self._changed_at, self._busy_at)


def _is_shell(pid: int) -> bool:
    with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.path.basename(file.read(4096).partition(b"\0")[0]) in _SHELLS
    return False
