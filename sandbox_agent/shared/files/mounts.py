"""Reads the table of mounted file systems."""

import os
import re
from contextlib import suppress
from typing import NamedTuple


class MountPoint(NamedTuple):
    """One mounted file system."""

    device: int
    kind: bytes
    """Such as b"ext4"."""
    is_writable: bool
    options: bytes
    """Those of the file system, with commas between them."""


def mount_points() -> dict[bytes, MountPoint]:
    """What is mounted at each path. Empty without /proc."""
    found = {}
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as table:
        for line in table:
            mount, source = (part.split(b" ") for part in line.rstrip(b"\n").split(b" - ", 1))
            path = re.sub(rb"\\([0-7]{3})", lambda escape: bytes([int(escape[1], 8)]), mount[4])
            device = os.makedev(*map(int, mount[2].split(b":")))
            found[path] = MountPoint(device, source[0], mount[5].startswith(b"rw"), source[-1])
    return found


def kinds_by_device() -> dict[int, bytes]:
    """The type of each mounted file system, such as b"ext4", by device number. Empty without /proc."""
    return {mount.device: mount.kind for mount in mount_points().values()}
