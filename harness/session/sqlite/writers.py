"""Who writes a session, and how to wake them. The kernel keeps both, so a killed process leaves neither.

A writer holds a lock on one file, and listens on a named pipe: its wakeup_pipe. Opening a pipe to write
succeeds only while somebody listens, which tells that a session is live without contending for its lock.
"""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from harness.text import valid_unicode


class WriterLock:
    """Raises `BlockingIOError` if it is held, whether by this process or by another."""

    def __init__(self, path: Path, session_id: str) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(self._descriptor)
            raise
        # It lets those who wait for this process name the session. A full disk must not stop a removal.
        with suppress(OSError):
            os.write(self._descriptor, valid_unicode(session_id).encode())

    def release(self) -> None:
        # Closing is not enough: a child process that was just forked shares the lock.
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        os.close(self._descriptor)


class WakeupPipe:
    def __init__(self, path: Path) -> None:
        self._path = path
        path.unlink(missing_ok=True)
        os.mkfifo(path, 0o600)
        # Open for writing too, or the pipe would read as ended each time that a caller left.
        self._descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def fileno(self) -> int:
        return self._descriptor

    def drain(self) -> None:
        with suppress(BlockingIOError):
            os.read(self._descriptor, 1 << 16)

    def close(self) -> None:
        os.close(self._descriptor)
        self._path.unlink(missing_ok=True)


class Writers:
    """Sessions go by their keys here, which are safe as file names and never used twice."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def lock(self, key: int, session_id: str) -> WriterLock:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        return WriterLock(self._folder / f"{key}.lock", session_id)

    def listen(self, key: int) -> WakeupPipe:
        """Only for the holder of the lock."""
        return WakeupPipe(self._folder / f"{key}.bell")

    def wake(self, key: int) -> None:
        self._write_to_pipe(key, b"!")

    def __contains__(self, key: object) -> bool:
        """Whether the session has a writer."""
        return self._write_to_pipe(key, b"")

    def forget(self, key: int) -> None:
        for suffix in ("lock", "bell"):
            (self._folder / f"{key}.{suffix}").unlink(missing_ok=True)

    def _write_to_pipe(self, key: object, signal: bytes) -> bool:
        try:
            descriptor = os.open(f"{self._folder}/{key}.bell", os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        # A full pipe has woken already, and a broken one has just lost its listener.
        with suppress(BlockingIOError, BrokenPipeError):
            if signal:
                os.write(descriptor, signal)
        os.close(descriptor)
        return True
