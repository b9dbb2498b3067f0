"""The private folder that a sandbox has on the host, inside a folder that other users can write."""

import os
import shutil
import stat
from pathlib import Path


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
