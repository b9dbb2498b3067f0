"""Recognises a root file system on fuse-overlayfs, which engines use where the kernel's overlay is barred.

There each call is a round trip to one daemon, which serves them in turn, and starting commands need it too.
"""

import contextlib
import fcntl
import os
from functools import cache

from sandbox_agent.shared.files.mounts import kinds_by_device


def is_served(descriptor: int) -> bool:
    """Whether an open file or folder lies on it."""
    return (device := _device()) is not None and os.fstat(descriptor).st_dev == device


def bypass_cache(descriptor: int) -> bool:
    """Send a large file's bytes straight to and from the daemon, if it has one. Says whether it does.

    The file system beneath caches them anyway. A second cache doubles the work and the memory, and is filled
    and flushed in bursts of requests that commands would queue behind.
    """
    if is_served(descriptor):
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_DIRECT)
            return True
    return False


@cache
def _device() -> int | None:
    device = os.stat("/").st_dev
    return device if kinds_by_device().get(device) == b"fuse.fuse-overlayfs" else None
