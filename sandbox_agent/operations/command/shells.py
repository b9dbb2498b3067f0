"""Gives each script a shell of its own: a warm one if one is waiting, or else a new one.

Bash runs a stub that reads the script from stdin. Warm shells wait with the user, directory and environment
of an earlier command, since the next is likely to have the same.
"""

import os
import sys
from typing import NamedTuple

from sandbox_agent.operations.command.spawning import SpawnOptions, length_prefixed
from sandbox_agent.operations.command.warm_shells import WarmShells
from sandbox_agent.process.child import ChildProcess
from sandbox_agent.process.processes import ProcessManager

_MAX_WARM_SETS = 3
_ARGUMENT_CHARACTERS = 30_000
"""Linux takes 128 KiB in one argument, and a character may be four bytes."""


class StartedProcess(NamedTuple):
    """A command's process, which has yet to be sent its script and its input."""

    child: ChildProcess
    preamble: bytes = b""
    """What must be written to its stdin before the command's input."""
    was_warm: bool = False
    """It was started earlier, so an earlier command may have killed it."""


class ShellStarter:
    """Starts shells for scripts, and keeps warm ones for the last few SpawnOptions that were used."""

    def __init__(self, processes: ProcessManager, shell: str) -> None:
        self._processes = processes
        self._shell = shell
        # The bash of macOS is too old for `read -N`.
        self._reads_script = os.path.basename(shell) == "bash" and sys.platform == "linux"
        self._warm: dict[SpawnOptions, WarmShells] = {}
        self._last_new: SpawnOptions | None = None
        self._is_closed = False

    async def start(self, script: str, options: SpawnOptions, *, fresh: bool = False) -> StartedProcess:
        """Return a shell for the script. With `fresh`, never a warm one. Raises OSError if none can start."""
        if not self._reads_script:
            await self._processes.wait_to_spawn()
            return StartedProcess(options.spawn(self._processes, script_argv(self._shell, script)))
        preamble = length_prefixed(script)
        if not fresh and (warm := self._warm.get(options)) and (child := warm.take()):
            return StartedProcess(child, preamble, was_warm=True)
        await self._processes.wait_to_spawn()
        return StartedProcess(options.spawn_shell(self._processes, self._shell), preamble)

    def warm_up(self, options: SpawnOptions) -> None:
        """Start warm shells for the next command that has these options."""
        if self._is_closed or not self._reads_script or options.has_input:
            return
        if not (warm := self._warm.pop(options, None)):
            # Variables that are new each time would waste two shells a command, so wait for a repeat.
            if self._warm and options != self._last_new:
                self._last_new = options
                return
            warm = WarmShells(self._processes, self._shell, options)
        self._warm[options] = warm
        if len(self._warm) > _MAX_WARM_SETS:
            self._warm.pop(next(iter(self._warm))).close()
        warm.refill()

    def close(self) -> None:
        """End the warm shells, and start no more."""
        self._is_closed = True
        while self._warm:
            self._warm.popitem()[1].close()


def script_argv(shell: str, script: str) -> list[str]:
    """The argv that runs a script of any length, and leaves stdin to it."""
    if len(script) <= _ARGUMENT_CHARACTERS:
        return [shell, "-c", "--", script]
    parts = [script[at : at + _ARGUMENT_CHARACTERS] for at in range(0, len(script), _ARGUMENT_CHARACTERS)]
    joined = "".join(f"${{{number}}}" for number in range(1, len(parts) + 1))
    return [shell, "-c", f'eval "set --; {joined}"', shell, *parts]
