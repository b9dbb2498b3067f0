"""Shells that are started ahead of time, so that a script does not wait for bash to load."""

import os
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from sandbox_agent.operations.command.launch import Launch
from sandbox_agent.process.child import Child
from sandbox_agent.process.processes import Processes

_WAITING = 2
"""One is still starting when a second command comes."""


class _Waiting(NamedTuple):
    child: Child
    surroundings: tuple[int, ...]


class Stock:
    """The shells that wait for a script with one user, folder and environment."""

    def __init__(self, processes: Processes, shell: str, launch: Launch) -> None:
        self._processes = processes
        self._shell = shell
        self._launch = launch
        self._start_up_file = dict(launch.env).get("BASH_ENV")
        self._waiting: deque[_Waiting] = deque()

    def take(self) -> Child | None:
        """The shell that has waited longest, of those that a new one would not differ from."""
        while self._waiting:
            child, found = self._waiting.popleft()
            with suppress(OSError):
                if child.status is None and found == self._surroundings():
                    return child
            child.dismiss()
        return None

    def refill(self) -> None:
        with suppress(OSError):  # The next such command will meet the same error, and report it.
            while len(self._waiting) < _WAITING:
                found = self._surroundings()
                self._waiting.append(_Waiting(self._launch.spawn_shell(self._processes, self._shell), found))

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop().child.dismiss()

    def _surroundings(self) -> tuple[int, ...]:
        """What a shell takes in as it starts, and a command may change: its folder, and `BASH_ENV`."""
        folder = os.stat(self._launch.cwd)
        if self._start_up_file:
            with suppress(OSError):
                file = os.stat(os.path.join(self._launch.cwd, self._start_up_file))
                return folder.st_dev, folder.st_ino, file.st_ino, file.st_size, file.st_ctime_ns
        return folder.st_dev, folder.st_ino
