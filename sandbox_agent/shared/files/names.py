"""Caches the names in folders, so that a listing reads again only the folders that have changed.

Through FUSE, reading a folder costs far more than a stat of its entries. Any entry that is added, removed
or renamed moves its folder's ctime, which no program can set back.
"""

import os
import time
from collections.abc import Iterable, Iterator

from sandbox_agent.shared.files.mounts import kinds_by_device

_SECOND = 1_000_000_000
_LOCAL_KINDS = (b"ext4", b"xfs", b"tmpfs", b"overlay")

_Stamp = tuple[bytes, int, int, int, int, tuple[int, int]]


def tick(time_ns: int) -> int:
    """A timestamp's granularity, in nanoseconds: how long it may stand still while its file changes.

    A time in whole seconds is taken to come from a file system with a coarse clock.
    """
    return _SECOND // 50 if time_ns % _SECOND else 2 * _SECOND


class NameCache:
    """The names in each folder of one walk. Of an earlier walk's folders, it keeps those met again."""

    def __init__(self, earlier: "NameCache | None" = None) -> None:
        self._earlier = earlier._known if earlier else {}
        self._known: dict[_Stamp, bytes] = {}
        self._reader = os.geteuid(), os.getegid()
        self._devices = _local_devices()

    def names_in(self, folder: bytes, status: os.stat_result) -> Iterable[bytes]:
        """The names in a folder: from the earlier walk if its status is unchanged, or else from the disk."""
        stamp = self._stamp(folder, status)
        if (joined := self._earlier.get(stamp)) is None:
            return self._read(folder)
        self._known[stamp] = joined
        return joined.split(b"/") if joined else ()

    def _read(self, folder: bytes) -> Iterator[bytes]:
        # Through one descriptor, so that the stamp and the names are of one folder, whatever is renamed.
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        names = []
        try:
            now, status = time.time_ns(), os.fstat(descriptor)
            # One by one: FUSE sends the entries' statuses along only while it sees them being asked for.
            with os.scandir(descriptor) as entries:
                for entry in entries:
                    names.append(name := os.fsencode(entry.name))
                    yield name
        finally:
            os.close(descriptor)
        if status.st_dev in self._devices and now - status.st_ctime_ns > tick(status.st_ctime_ns):
            self._known[self._stamp(folder, status)] = b"/".join(names)

    def _stamp(self, folder: bytes, status: os.stat_result) -> _Stamp:
        return folder, status.st_ino, status.st_ctime_ns, status.st_mtime_ns, status.st_dev, self._reader


def _local_devices() -> set[int]:
    """The devices whose folders may be cached. Any other may be a network share, with unreliable times."""
    local = (device for device, kind in kinds_by_device().items() if kind in _LOCAL_KINDS)
    return {os.stat("/").st_dev, *local}
