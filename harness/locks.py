"""File locks (`flock`) between threads and processes, and waits for them that can be interrupted.

A holder may be stopped (Ctrl-Z, a debugger) for any length of time, so no wait has a time limit. Instead a
long wait logs which process holds the lock, and gives up once the waiting work has been interrupted.
"""

import asyncio
import fcntl
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

logger = logging.getLogger(__name__)

SESSION_LOCKS = "writers"
"""A session's writer keeps a `.lock` file open in a folder of this name. The file holds the session's id."""
_PATIENCE = 1.5
"""Seconds. A shorter wait is ordinary: it is not reported, and not given up."""
_MOST_SESSIONS_NAMED = 3


@dataclass
class _Scope:
    is_interrupted: Callable[[], bool]
    gave_up: bool = False


_scopes: ContextVar[tuple[_Scope, ...]] = ContextVar("scopes", default=())
_reported: dict[str, tuple[str, float]] = {}
"""For each lock, the last holder that was reported, and when it was last seen. Many waiters report once."""


@contextmanager
def interruptible(is_interrupted: Callable[[], bool] | None = None) -> Iterator[None]:
    """Make long waits give up once the current task is cancelled, or once `is_interrupted` says so.

    This reaches the tasks and threads that the block starts, even those shielded from cancellation.
    An error that follows from giving up leaves the block as `CancelledError`.
    """
    task = asyncio.current_task()
    before = task.cancelling() if task else 0
    scope = _Scope(is_interrupted or (lambda: task is not None and task.cancelling() > before))
    token = _scopes.set((*_scopes.get(), scope))
    try:
        yield
    except Exception as error:
        if scope.gave_up:
            raise asyncio.CancelledError from error
        raise
    finally:
        _scopes.reset(token)


class Wait:
    """Paces the attempts to take one lock, and logs who holds it if that takes long.

    Make it in the task that waits, whose `interruptible` scopes it keeps. Any thread may then use it.

    Args:
        what: Completes "Waiting for …".
        paths: The files on which the holder may have its lock.
    """

    def __init__(self, what: str, *paths: str | Path) -> None:
        self._what = what
        self._paths = paths
        self._scopes = _scopes.get()
        self._began = time.monotonic()

    def next_pause(self) -> float:
        """After a failed attempt, the seconds until the next. Raises InterruptedError to give up."""
        waited = time.monotonic() - self._began
        if waited < _PATIENCE:
            return min(0.002 + waited / 10, 0.05)
        if interrupted := [scope for scope in self._scopes if scope.is_interrupted()]:
            for scope in interrupted:
                scope.gave_up = True
            raise InterruptedError(f"The wait for {self._what} was interrupted.")
        self._report()
        return 0.1

    def _report(self) -> None:
        now = time.monotonic()
        last, seen = _reported.get(self._what, ("", 0))
        if last and now - seen < 1:
            return
        holder = _describe(_holder(self._paths))
        _reported[self._what] = holder, now
        if holder != last or now - seen > 2 * _PATIENCE:
            logger.warning("Waiting for %s, which is held by %s.", self._what, holder)


def try_lock(descriptor: int, *, shared: bool = False) -> bool:
    """Lock an open file or folder without waiting, and say whether that worked.

    A `shared` lock keeps out only exclusive ones.
    """
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def unlock_and_close(descriptor: int) -> None:
    """Release a lock. Closing alone is not enough: a child process that was just forked shares the lock."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


@contextmanager
def locked(folder: str | Path, what: str | None = None, *, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on a folder. The kernel frees the lock of a holder that is killed.

    `what` completes "Waiting for …". Raises InterruptedError if the wait is given up, and without `wait`,
    BlockingIOError if the folder is held.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        waiting = Wait(what or f"the folder {folder}", folder)
        while not try_lock(descriptor):
            if not wait:
                raise BlockingIOError(f"{folder} is locked.")
            time.sleep(waiting.next_pause())
        yield
    finally:
        unlock_and_close(descriptor)


def _holder(paths: Sequence[str | Path]) -> int | None:
    """The pid that has an exclusive lock on one of the files, from /proc/locks. None where that is unknown.

    The kernel is asked, since a holder can be stopped before it leaves a note, or be another program.
    """
    devices = {}
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            devices[str(status.st_ino)] = f"{os.major(status.st_dev):02x}:{os.minor(status.st_dev):02x}"
    found = []
    for line in _read("/proc/locks").splitlines():
        match line.split():
            case [_, _, _, "WRITE", pid, file, start, _] if int(pid) > 0:
                device, _, inode = file.rpartition(":")
                if inode in devices:
                    # On btrfs and overlayfs the devices differ. SQLite's lowest byte is its write lock.
                    found.append((device != devices[inode], int(start), int(pid)))
    return min(found)[-1] if found else None


def _describe(pid: int | None) -> str:
    """Name a process and its sessions. Never its arguments, which may hold a secret."""
    if pid is None:
        return "another process"
    if pid == os.getpid():
        return "another task of this process"
    name, _, rest = _read(f"/proc/{pid}/stat").partition("(")[2].rpartition(") ")
    if sessions := _sessions_of(pid):
        more = ", …" if sessions[_MOST_SESSIONS_NAMED:] else ""
        named = ", ".join(sessions[:_MOST_SESSIONS_NAMED])
        who = f"session{'s' if sessions[1:] else ''} {named}{more} (process {pid})"
    else:
        who = f"process {pid} ({name})" if name else f"process {pid}"
    return f"{who}. That process is stopped: `kill -CONT {pid}` lets it go on" if rest[:1] == "T" else who


def _sessions_of(pid: int) -> list[str]:
    ids = set()
    with suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                if (file := link.readlink()).match(f"{SESSION_LOCKS}/*.lock"):
                    ids.add(_read(file))
    return sorted(ids - {""})


def _read(path: str | Path) -> str:
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""
