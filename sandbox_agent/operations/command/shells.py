"""Gives each script a fresh shell, and keeps a few waiting so that none starts on the critical path.

Bash runs a stub that reads the script from its standard input: a count of bytes, then the text. A shell
waits with the very user, folder and variables of an earlier command, since the next is likely the same.
"""

import os
import signal
import sys
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from sandbox_agent.processes import Child, Processes
from sandbox_agent.users import User

WAITING_PER_LAUNCH = 2
"""One is still starting when commands come back to back."""
LAUNCHES_REMEMBERED = 3
_COUNT_DIGITS = 8
_ARGUMENT_CHARACTERS = 30_000
"""Linux takes 128 KiB in one argument, and a character may be four bytes."""

# The variable is the one in which `bash -c` keeps its script, so nothing else is left behind.
_READ_SCRIPT = (
    f"read -r -N {_COUNT_DIGITS} BASH_EXECUTION_STRING"
    " && LC_ALL=C read -r -N $BASH_EXECUTION_STRING BASH_EXECUTION_STRING || exit; "
)
_RUN_SCRIPT = 'SECONDS=0; eval -- "$BASH_EXECUTION_STRING"'


class Launch(NamedTuple):
    """All that a process is given when it starts, but for its program."""

    user: User
    cwd: str
    env: tuple[tuple[str, str], ...]
    merge_output: bool
    has_input: bool

    def spawn(self, processes: Processes, argv: list[str], *, piped: bool = False) -> Child:
        return processes.spawn(
            argv,
            user=self.user,
            cwd=self.cwd,
            env=dict(self.env),
            stdin=piped or self.has_input,
            merge_output=self.merge_output,
        )


class Start(NamedTuple):
    child: Child
    preamble: bytes = b""
    """What the child must be sent before its input."""
    waited: bool = False
    """It was started earlier, so an earlier command may have killed it."""


class _Waiting(NamedTuple):
    child: Child
    folder: tuple[int, int]


class Shells:
    def __init__(self, processes: Processes, shell: str) -> None:
        self._processes = processes
        self._shell = shell
        # The bash of macOS is too old for `read -N`.
        self._reads_script = os.path.basename(shell) == "bash" and sys.platform == "linux"
        self._waiting: dict[Launch, deque[_Waiting]] = {}
        self._last_new: Launch | None = None

    def start(self, script: str, launch: Launch, *, fresh: bool = False) -> Start:
        if not self._reads_script:
            return Start(launch.spawn(self._processes, self._argv(script)))
        text = script.encode() or b" "
        preamble = b"%*d%b" % (_COUNT_DIGITS, len(text), text)
        if not fresh and (child := self._take(launch)):
            return Start(child, preamble, waited=True)
        return Start(self._spawn(launch), preamble)

    def expect(self, launch: Launch) -> None:
        """Have shells wait for the next command like this one, once the loop has sent what it has."""
        if not self._reads_script or launch.has_input:
            return
        # Variables that are new each time would waste two shells a command, so wait for a repeat.
        if launch not in self._waiting and self._waiting and launch != self._last_new:
            self._last_new = launch
            return
        self._waiting[launch] = self._waiting.pop(launch, deque())
        if len(self._waiting) > LAUNCHES_REMEMBERED:
            for shell in self._waiting.pop(next(iter(self._waiting))):
                shell.child.close()
        self._processes.afterwards(self._fill)

    def close(self) -> None:
        """A waiting shell exits when its pipe closes."""
        while self._waiting:
            for shell in self._waiting.popitem()[1]:
                shell.child.close()

    def _take(self, launch: Launch) -> Child | None:
        waiting = self._waiting.get(launch)
        while waiting:
            child, folder = waiting.popleft()
            with suppress(OSError):
                # Its folder may have been replaced since, or a command may have stopped it.
                if child.status is None and folder == _identity(launch.cwd):
                    os.kill(child.pid, signal.SIGCONT)
                    return child
            child.close()
        return None

    def _fill(self) -> None:
        for launch, waiting in self._waiting.items():
            with suppress(OSError):  # The next such command will meet the same error, and report it.
                while len(waiting) < WAITING_PER_LAUNCH:
                    folder = _identity(launch.cwd)
                    waiting.append(_Waiting(self._spawn(launch), folder))

    def _spawn(self, launch: Launch) -> Child:
        # Programs such as ripgrep read a pipe, even an empty one, where they would pass over /dev/null.
        stub = _READ_SCRIPT + ("" if launch.has_input else "exec </dev/null; ") + _RUN_SCRIPT
        return launch.spawn(self._processes, [self._shell, "-c", stub], piped=True)

    def _argv(self, script: str) -> list[str]:
        if len(script) <= _ARGUMENT_CHARACTERS:
            return [self._shell, "-c", "--", script]
        parts = [script[at : at + _ARGUMENT_CHARACTERS] for at in range(0, len(script), _ARGUMENT_CHARACTERS)]
        joined = "".join(f"${{{number}}}" for number in range(1, len(parts) + 1))
        return [self._shell, "-c", f'eval "set --; {joined}"', self._shell, *parts]


def _identity(folder: str) -> tuple[int, int]:
    status = os.stat(folder)
    return status.st_dev, status.st_ino
