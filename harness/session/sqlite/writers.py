"""Locks a session for its one writer, and wakes that writer when mail comes, from any process.

A writer holds a lock on one file, and listens on a named pipe. The kernel keeps both, so a killed process
leaves neither. Opening a pipe to write succeeds only while somebody listens, which tells that a session is
live without contending for its lock.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.locks import try_lock, unlock_and_close
from harness.session import errors
from harness.text import valid_unicode


class WakeupPipe:
    """The reading end of a named pipe, which becomes readable when the session has new mail."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.unlink(missing_ok=True)
        os.mkfifo(path, 0o600)
        # Open for writing too, or the pipe would read as ended each time that a caller left.
        self._descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)

    def fileno(self) -> int:
        """The file descriptor, for an event loop to watch."""
        return self._descriptor

    def drain(self) -> None:
        """Discard the wake-ups that have come."""
        with suppress(BlockingIOError):
            os.read(self._descriptor, 1 << 16)

    def close(self) -> None:
        """Close the pipe, and delete it."""
        os.close(self._descriptor)
        self._path.unlink(missing_ok=True)


class Writers:
    """The directory of locks and pipes. Sessions go by their keys, which are safe names and never reused."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @contextmanager
    def locked(self, key: int, session_id: str) -> Iterator[None]:
        """Hold a session's lock. Raises `SessionBusyError` if it is held, by this process or by another."""
        self._folder.mkdir(mode=0o700, exist_ok=True)
        descriptor = os.open(self._folder / f"{key}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if not try_lock(descriptor):
                raise errors.busy(session_id)
            # It lets those who wait for this process name the session. A full disk must not stop a removal.
            with suppress(OSError):
                os.write(descriptor, valid_unicode(session_id).encode())
            yield
        finally:
            unlock_and_close(descriptor)

    def listen(self, key: int) -> WakeupPipe:
        """Make the session's pipe. Only the holder of its lock may."""
        return WakeupPipe(self._folder / f"{key}.bell")

    def wake(self, key: int) -> None:
        """Tell the session's writer, if it has one, to read its mail."""
        self._write_to_pipe(key, b"!")

    def __contains__(self, key: object) -> bool:
        """Whether the session has a writer."""
        return self._write_to_pipe(key, b"")

    def forget(self, key: int) -> None:
        """Delete the files of a session that was removed."""
        for suffix in ("lock", "bell"):
            (self._folder / f"{key}.{suffix}").unlink(missing_ok=True)

    def _write_to_pipe(self, key: object, signal: bytes) -> bool:
        try:
            descriptor = os.open(f"{self._folder}/{key}.bell", os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return False
        # A full pipe holds a wake-up already, and a broken one has just lost its listener.
        with suppress(BlockingIOError, BrokenPipeError):
            if signal:
                os.write(descriptor, signal)
        os.close(descriptor)
        return True
