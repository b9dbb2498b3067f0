"""Shells that are started ahead of time, so that a script does not wait for bash to load."""

import os
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from sandbox_agent.operations.command.spawning import SpawnOptions
from sandbox_agent.process.child import ChildProcess
from sandbox_agent.process.processes import ProcessManager

_WAITING = 2
"""With fewer, the next shell would still be starting when a second command comes."""


class _Waiting(NamedTuple):
    child: ChildProcess
    fingerprint: tuple[int, ...]


class WarmShells:
    """The shells that wait for a script with one user, folder and environment."""

    def __init__(self, processes: ProcessManager, shell: str, options: SpawnOptions) -> None:
        self._processes = processes
        self._shell = shell
        self._options = options
        self._start_up_file = dict(options.env).get("BASH_ENV")
        self._waiting: deque[_Waiting] = deque()

    def take(self) -> ChildProcess | None:
        """Return the oldest shell that is alive and no different from a new one, or None."""
        while self._waiting:
            child, found = self._waiting.popleft()
            with suppress(OSError):
                if child.status is None and found == self._fingerprint():
                    return child
            child.dismiss()
        return None

    def refill(self) -> None:
        """Start shells until enough are waiting."""
        with suppress(OSError):  # The next such command will meet the same error, and report it.
            while len(self._waiting) < _WAITING:
                found = self._fingerprint()
                self._waiting.append(_Waiting(self._options.spawn_shell(self._processes, self._shell), found))

    def close(self) -> None:
        """End the waiting shells."""
        while self._waiting:
            self._waiting.pop().child.dismiss()

    def _fingerprint(self) -> tuple[int, ...]:
        """Identifies what a shell reads as it starts, and a command may change: its cwd, and `BASH_ENV`."""
        folder = os.stat(self._options.cwd)
        if self._start_up_file:
            with suppress(OSError):
                file = os.stat(os.path.join(self._options.cwd, self._start_up_file))
                return folder.st_dev, folder.st_ino, file.st_ino, file.st_size, file.st_ctime_ns
        return folder.st_dev, folder.st_ino
