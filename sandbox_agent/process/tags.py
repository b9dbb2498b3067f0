"""Tells which command a process descends from.

A process group loses any descendant that calls setsid, and a variable any that clears its environment.
So each command gets a number of its own, its mark, as a resource limit that the kernel does not enforce.
Every descendant inherits it.
"""

import os
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from sandbox_agent.process.users import User

_RLIMIT_LOCKS = 10
_LIMITS = {_RLIMIT_LOCKS: b"Max file locks", resource.RLIMIT_RSS: b"Max resident set"}
"""By their names in /proc. gVisor takes only the second."""
_COUNT = 1 << 36


class Marked(NamedTuple):
    mark: int
    group: int
    threads: int


class Marks:
    """Where no limit can be used, as on macOS, marks are given out and none is ever found."""

    def __init__(self) -> None:
        self._limit = next(filter(_is_usable, _LIMITS), None)
        self._own = (-1, -1) if self._limit is None else resource.getrlimit(self._limit)
        # Agents on one host must not share marks, and one that a marked command started can only go lower.
        half = (self._own[1] if self._own[1] > 0 else 1 << 62) // 2
        first = half + int.from_bytes(os.urandom(8)) % (half - _COUNT)
        self.given = range(first, first)

    def new(self) -> int:
        """Each is higher than the last."""
        self.given = range(self.given.start, self.given.stop + 1)
        return self.given[-1]

    @contextmanager
    def inherited(self, mark: int) -> Iterator[None]:
        """A child that starts in this block bears the mark. One set later would miss its first forks."""
        if self._limit is None:
            yield
            return
        resource.setrlimit(self._limit, (mark, self._own[1]))
        try:
            yield
        finally:
            resource.setrlimit(self._limit, self._own)

    def fix(self, pid: int, mark: int) -> None:
        """Make it the hard limit too, since `su` resets the soft one."""
        if self._limit is not None:
            resource.prlimit(pid, self._limit, (mark, mark))

    def find(self, marks: range) -> Iterator[Marked]:
        """The living processes that bear one of these marks."""
        if self._limit is None:
            return
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            try:
                mark = next((limit for limit in _read_limit(pid, self._limit) if limit in marks), None)
                if mark is None:
                    continue
                fields = _read(pid, "stat").rpartition(b")")[2].split()
                state, group, threads = fields[0], int(fields[2]), int(fields[17])
            except (OSError, IndexError):
                continue
            # A process whose first thread has ended shows as a zombie while the others run.
            # One that is being reaped is in no group.
            if (state != b"Z" or threads > 1) and group > 1 and group != os.getpgrp():
                yield Marked(mark, group, threads)


def _is_usable(limit: int) -> bool:
    if sys.platform != "linux":
        return False
    try:
        own = resource.getrlimit(limit)
        resource.setrlimit(limit, own)
    except (OSError, ValueError):
        return False
    return not 0 <= own[1] <= 4 * _COUNT


def _read_limit(pid: int, limit: int) -> tuple[int, ...]:
    with suppress(PermissionError):
        return resource.prlimit(pid, limit)
    with suppress(FileNotFoundError):
        values = _read(pid, "limits").partition(_LIMITS[limit])[2].split(maxsplit=2)[:2]
        return tuple(int(value) for value in values if value.isdigit())
    # gVisor has no such file, and shows a process's limits only to its own user.
    owner = os.stat(f"/proc/{pid}")
    with User(owner.st_uid, owner.st_gid, (), "/", foreign=os.getuid() == 0).assumed():
        return resource.prlimit(pid, limit)


def _read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read(4096)
