"""Tells what kind of file system each device holds."""

import os
from contextlib import suppress


def kinds_by_device() -> dict[int, bytes]:
    """The type of each mounted file system, such as b"ext4", by device number. Empty without /proc."""
    kinds = {}
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        for line in mounts:
            mount, _, source = line.partition(b" - ")
            kinds[os.makedev(*map(int, mount.split()[2].split(b":")))] = source.partition(b" ")[0]
    return kinds
