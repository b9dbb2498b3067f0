"""Sets disk space aside for the SQLite store, since even deleting from it takes space."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_SMALLEST = 512 << 10
_LARGEST = 8 << 20
"""More than the write-ahead log usually holds, so that the log can still be folded into the file."""


def is_full(folder: Path) -> bool:
    """Whether the folder's disk has too little room for even a small write."""
    try:
        return shutil.disk_usage(folder).free < _SMALLEST
    except OSError:
        return False


class DiskReserve:
    """A file of zeros beside the database, which grows with it."""

    def __init__(self, database: Path) -> None:
        self._path = database.with_name("reserve")
        self._guarded = (database, Path(f"{database}-wal"))

    def top_up(self) -> None:
        """Grow the file if it is too small, but never into the last of the disk's room."""
        wanted, stored = _SMALLEST, sum(map(_size, self._guarded))
        while wanted < min(stored + _SMALLEST // 2, _LARGEST):
            wanted *= 2
        with suppress(OSError):
            if _size(self._path) < wanted and shutil.disk_usage(self._path.parent).free > 3 * wanted:
                with open(os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    if hasattr(os, "posix_fallocate"):
                        os.posix_fallocate(file.fileno(), 0, wanted)
                    else:
                        file.write(bytes(wanted))

    def release(self) -> None:
        """Delete the file, to free its space."""
        with suppress(OSError):
            self._path.unlink()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
