"""Sets disk space aside for the SQLite store, since even deleting from it takes space."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

_NAME = "reserve"
_SMALLEST = 512 << 10
_LARGEST = 8 << 20
"""More than the write-ahead log usually holds, so that the log can still be folded into the file."""


def is_full(folder: Path) -> bool:
    """Whether the folder's disk has too little room for even a small write."""
    try:
        return shutil.disk_usage(folder).free < _SMALLEST
    except OSError:
        return False


def top_up(database: Path) -> None:
    """Grow the reserve, a file of zeros beside the database, but never into the last of the disk's room."""
    path = database.with_name(_NAME)
    wanted, stored = _SMALLEST, _size(database) + _size(Path(f"{database}-wal"))
    while wanted < min(stored + _SMALLEST // 2, _LARGEST):
        wanted *= 2
    with suppress(OSError):
        if _size(path) < wanted and shutil.disk_usage(path.parent).free > 3 * wanted:
            with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, wanted)
                else:
                    file.write(bytes(wanted))


def release(database: Path) -> None:
    """Delete the reserve, to free its space."""
    with suppress(OSError):
        database.with_name(_NAME).unlink()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
