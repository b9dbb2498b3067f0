"""Gives each script a fresh shell, and keeps a few waiting so that none starts on the critical path.

Bash runs a stub that reads the script from its standard input. A shell waits with the very user, folder and
variables of an earlier command, since the next is likely the same.
"""

import os
import sys
from typing import NamedTuple

from sandbox_agent.operations.command.launch import Launch, counted
from sandbox_agent.operations.command.warm_shells import Stock
from sandbox_agent.process.child import Child
from sandbox_agent.process.processes import Processes

LAUNCHES_REMEMBERED = 3
_ARGUMENT_CHARACTERS = 30_000
"""Linux takes 128 KiB in one argument, and a character may be four bytes."""


class Start(NamedTuple):
    child: Child
    preamble: bytes = b""
    """What the child must be sent before its input."""
    waited: bool = False
    """It was started earlier, so an earlier command may have killed it."""


class Shells:
    def __init__(self, processes: Processes, shell: str) -> None:
        self._processes = processes
        self._shell = shell
        # The bash of macOS is too old for `read -N`.
        self._reads_script = os.path.basename(shell) == "bash" and sys.platform == "linux"
        self._stocks: dict[Launch, Stock] = {}
        self._last_new: Launch | None = None
        self._is_closed = False

    async def start(self, script: str, launch: Launch, *, fresh: bool = False) -> Start:
        if not self._reads_script:
            await self._processes.turn()
            return Start(launch.spawn(self._processes, self._argv(script)))
        preamble = counted(script)
        if not fresh and (stock := self._stocks.get(launch)) and (child := stock.take()):
            return Start(child, preamble, waited=True)
        await self._processes.turn()
        return Start(launch.spawn_shell(self._processes, self._shell), preamble)

    def expect(self, launch: Launch) -> None:
        """Have shells wait for the next command like one that has ended."""
        if self._is_closed or not self._reads_script or launch.has_input:
            return
        if not (stock := self._stocks.pop(launch, None)):
            # Variables that are new each time would waste two shells a command, so wait for a repeat.
            if self._stocks and launch != self._last_new:
                self._last_new = launch
                return
            stock = Stock(self._processes, self._shell, launch)
        self._stocks[launch] = stock
        if len(self._stocks) > LAUNCHES_REMEMBERED:
            self._stocks.pop(next(iter(self._stocks))).close()
        stock.refill()

    def close(self) -> None:
        self._is_closed = True
        while self._stocks:
            self._stocks.popitem()[1].close()

    def _argv(self, script: str) -> list[str]:
        if len(script) <= _ARGUMENT_CHARACTERS:
            return [self._shell, "-c", "--", script]
        parts = [script[at : at + _ARGUMENT_CHARACTERS] for at in range(0, len(script), _ARGUMENT_CHARACTERS)]
        joined = "".join(f"${{{number}}}" for number in range(1, len(parts) + 1))
        return [self._shell, "-c", f'eval "set --; {joined}"', self._shell, *parts]
