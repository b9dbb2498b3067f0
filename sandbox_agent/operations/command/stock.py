"""The shells that wait for one launch: two that were started alone, and broods while commands come fast."""

import asyncio
import os
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from sandbox_agent.cgroup import Cgroup
from sandbox_agent.child import Child
from sandbox_agent.operations.command.broods import BYTES, SIZE, Brood, can_fork
from sandbox_agent.operations.command.launch import Launch
from sandbox_agent.processes import Processes

_SINGLES = 2
"""One is still starting when a second command comes."""
_BROODS = 4
_HATCHING = 2
_QUICK_SECONDS = 0.02
"""Beside a command that takes longer, forking saves too little to pay for the shells that go unused."""
_BURST_COMMANDS = 8
_BURST_SECONDS = 0.005
"""A burst is that many commands, each within this time of the one before. A brood would slow fewer."""


class _Single(NamedTuple):
    child: Child
    surroundings: tuple[int, ...]


class Stock:
    def __init__(self, processes: Processes, shell: str, launch: Launch, cgroup: Cgroup) -> None:
        self._loop = asyncio.get_running_loop()
        self._processes = processes
        self._shell = shell
        self._launch = launch
        self._cgroup = cgroup
        self._start_up_file = dict(launch.env).get("BASH_ENV")
        self._may_fork = processes.is_init and can_fork(launch)
        self._has_forked = False
        self._singles: deque[_Single] = deque()
        self._broods: dict[Brood, asyncio.Task[None]] = {}
        self._queue = asyncio.Lock()
        self._news = asyncio.Event()
        self._streak = 0
        self._last_asked = 0.0

    async def take(self) -> Child | None:
        """A waiting shell. If there is none, it is now the caller's turn to spawn one."""
        now = self._loop.time()
        self._streak = self._streak + 1 if now - self._last_asked < _BURST_SECONDS else 0
        self._last_asked = now
        if not self._queue.locked() and (child := self._take_now()):
            return child
        async with self._queue:
            with suppress(TimeoutError):
                while not (child := self._take_now()) and self._broods:
                    self._news.clear()
                    async with asyncio.timeout_at(max(brood.due for brood in self._broods)):
                        await self._news.wait()
            if not child:
                await self._processes.turn()
            return child

    async def take_single(self) -> Child | None:
        """As `take`, but never one of a brood."""
        if not (child := self._single()):
            await self._processes.turn()
        return child

    def refill(self, took: float) -> None:
        """Call it when a command has ended, with the seconds that it ran."""
        if took < _QUICK_SECONDS and self._needs_brood() and self._cgroup.has_room(2 * SIZE, 2 * BYTES):
            brood = Brood(self._processes, self._shell, self._launch, is_first=not self._has_forked)
            self._broods[brood] = self._loop.create_task(self._keep(brood))
        self._start_singles()

    def close(self) -> None:
        while self._singles:
            self._singles.pop().child.dismiss()
        for task in self._broods.values():
            task.cancel()

    async def _keep(self, brood: Brood) -> None:
        try:
            await brood.live(self._news.set)
        finally:
            del self._broods[brood]
            self._news.set()
        self._may_fork &= not brood.is_barren
        if not self._is_in_burst():
            self._start_singles()

    def _start_singles(self) -> None:
        # A crowd gains nothing from two more, which would only take the CPU from a brood that hatches.
        if any(brood.is_hatched or self._queue.locked() for brood in self._broods):
            return
        with suppress(OSError):  # The next such command will meet the same error, and report it.
            while len(self._singles) < _SINGLES:
                found = self._surroundings()
                self._singles.append(_Single(self._launch.spawn_shell(self._processes, self._shell), found))

    def _needs_brood(self) -> bool:
        if not self._may_fork or not self._is_in_burst() or len(self._broods) >= _BROODS:
            return False
        hatching = sum(not brood.is_hatched for brood in self._broods)
        if self._queue.locked():
            return hatching < _HATCHING
        # Commands that come one by one need one brood, and the next only in time for its end.
        return not hatching and sum(brood.left for brood in self._broods) < SIZE // 2

    def _is_in_burst(self) -> bool:
        is_recent = self._loop.time() - self._last_asked < _BURST_SECONDS
        return self._queue.locked() or (is_recent and self._streak >= _BURST_COMMANDS)

    def _take_now(self) -> Child | None:
        for brood in self._broods:
            if child := brood.take():
                self._has_forked = True
                return child
        return self._single()

    def _single(self) -> Child | None:
        while self._singles:
            # The newer is warmer in the CPU's caches, but just after a command it is still starting.
            child, found = self._singles.popleft() if self._streak else self._singles.pop()
            with suppress(OSError):
                if child.status is None and found == self._surroundings():
                    return child
            child.dismiss()
        return None

    def _surroundings(self) -> tuple[int, ...]:
        """What a shell takes in as it starts, and a command may change: its folder, and `BASH_ENV`."""
        folder = os.stat(self._launch.cwd)
        if self._start_up_file:
            with suppress(OSError):
                file = os.stat(os.path.join(self._launch.cwd, self._start_up_file))
                return folder.st_dev, folder.st_ino, file.st_ino, file.st_size, file.st_ctime_ns
        return folder.st_dev, folder.st_ino
