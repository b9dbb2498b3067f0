"""The private folder that a sandbox has on the host, inside a folder that other users can write."""

import os
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

ABANDONED_SECONDS = 3600.0


def temporary_folder() -> Path:
    """One that leaves room in a socket's path, which ends at about 100 bytes."""
    folder = tempfile.gettempdir()
    return Path(folder if len(os.fsencode(folder)) <= 64 else "/tmp")


def is_private(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    if not is_private(folder):
        raise PermissionError(f"{folder} is there already, and is not private to this user")


def remove_private(folder: Path) -> None:
    if is_private(folder):
        shutil.rmtree(folder, ignore_errors=True)


def remove_tree(folder: Path) -> None:
    """For a folder where this user's commands have worked, and may have left folders that are read-only."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                with suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder)


def probe_socket(address: str) -> None:
    """Raises OSError unless something listens on this socket. It never waits."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        probe.connect(address)


def remove_if_abandoned(folder: Path, address: Callable[[], str]) -> None:
    """Remove a folder that is old, unless something listens on its socket."""
    with suppress(OSError):
        if is_private(folder) and time.time() - folder.lstat().st_mtime > ABANDONED_SECONDS:
            try:
                probe_socket(address())
            except (FileNotFoundError, ConnectionRefusedError):
                remove_private(folder)
