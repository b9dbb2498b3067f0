"""Makes and removes the per-sandbox directories that only this user can enter, under /tmp and the like."""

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
    """Return a temporary directory whose path is short, since a socket's is limited to about 100 bytes."""
    folder = tempfile.gettempdir()
    return Path(folder if len(os.fsencode(folder)) <= 64 else "/tmp")


def is_private(folder: Path) -> bool:
    """Whether this is a real directory that this user owns and no other can use."""
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def make_private(folder: Path) -> None:
    """Make a private directory. Raises PermissionError if something else has its name."""
    folder.mkdir(mode=0o700, exist_ok=True)
    if not is_private(folder):
        raise PermissionError(f"{folder} is there already, and is not private to this user")


def remove_private(folder: Path) -> None:
    """Remove a directory and its content, but only if it is private."""
    if is_private(folder):
        with suppress(OSError):
            remove_tree(folder)


def remove_tree(folder: Path) -> None:
    """Remove a directory in which commands have worked, even if they left read-only directories."""
    for parent, names, _ in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                with suppress(OSError):
                    path.chmod(0o700)
    shutil.rmtree(folder)


def probe_socket(address: str) -> None:
    """Raise OSError unless something listens on this Unix socket. It never waits."""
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
