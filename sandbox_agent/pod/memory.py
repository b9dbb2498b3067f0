"""Kills a command that is about to use up a pod's memory, before the kernel can kill the agent.

In a pod the kernel cannot be left to choose. Under cgroup v2 the kubelet has it kill the whole container.
Under either version, a pod that requests less than its limit is already scored as a likely victim,
so a command cannot be offered in the agent's place. This is a race: a burst that outruns it still wins.
"""

import os
import signal
import threading
from contextlib import suppress
from typing import NamedTuple

from sandbox_agent.memory import Memory, read

_FASTEST_BYTES_PER_SECOND = 4 << 30
_LEAST_MARGIN = 12 << 20


class Process(NamedTuple):
    size: int
    pid: int


class MemoryGuard:
    """Runs in a thread, since the event loop may be busy, and only where the kernel cannot be trusted."""

    def __init__(self, root: str | None) -> None:
        self.kills = 0
        self._closed = threading.Event()
        self._dying: list[Process] = []
        if root is None or not _agent_is_exposed(root):
            return
        self._memory = Memory(root)
        if self._memory.limit:
            self._margin = max(self._memory.limit // 16, _LEAST_MARGIN)
            threading.Thread(target=self._watch, name="memory-guard", daemon=True).start()

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        pause = 0.0
        while not self._closed.wait(pause):
            room = self._memory.limit - self._memory.held()
            pause = min(max(room / _FASTEST_BYTES_PER_SECOND, 0.002), 0.5)
            self._dying = [process for process in self._dying if _holds_memory(process.pid)]
            excess = self._margin - room - sum(process.size for process in self._dying)
            if excess > 0 and not self._free(excess):
                pause = 0.1

    def _free(self, excess: int) -> bool:
        """Kill the largest processes, as the kernel would. False if a tmpfs holds the memory instead."""
        spared = {process.pid for process in self._dying}
        found = sorted((process for process in _commands() if process.pid not in spared), reverse=True)
        if sum(process.size for process in found) < self._margin:
            return False
        for process in found:
            if excess <= 0:
                break
            self.kills += 1
            with suppress(OSError):
                os.kill(process.pid, signal.SIGKILL)
            self._dying.append(process)
            excess -= process.size
        return True


def _agent_is_exposed(root: str) -> bool:
    score = int(read("/proc/self/oom_score_adj") or 0)
    return score > 0 or read(f"{root}/memory.oom.group").strip() == b"1"


def _commands() -> list[Process]:
    """The agent and the relays have their parents outside the container."""
    found = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        status, pages = _status(pid), read(f"/proc/{pid}/statm").split()
        if status and pages and status[1] != b"0":
            found.append(Process((int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGESIZE"), pid))
    return found


def _holds_memory(pid: int) -> bool:
    """A killed process shows none long before it has given all back, which is when its last thread ends."""
    status = _status(pid)
    return bool(status) and (status[0], status[17]) != (b"Z", b"1")


def _status(pid: int) -> list[bytes]:
    """From the state on. The parent is second, and the number of threads eighteenth."""
    return read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
