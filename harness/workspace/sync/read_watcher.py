"""A program that reports what other processes read in a folder, through Linux's inotify.

Its text is run in the sandbox by the runtime's Python, so it uses only the standard library. It prints a
newline once it watches. When its stdin closes, it prints the paths that were used, each ended by a NUL, a
listed folder's with a slash before that. It exits with an error if it may have missed a read.
"""

import ctypes
import errno
import os
import select
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress

_IN_ACCESS, _IN_OPEN, _IN_Q_OVERFLOW, _IN_ISDIR = 0x1, 0x20, 0x4000, 0x40000000
_EVENT = struct.Struct("iIII")


class Inotify:
    """Watches these folders for opens and reads."""

    def __init__(self, folders: list[bytes]) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor = libc.inotify_init1(os.O_NONBLOCK)
        self._folders: dict[int, bytes] = {}
        for folder in folders:
            watch = libc.inotify_add_watch(self.descriptor, folder, _IN_ACCESS | _IN_OPEN)
            if watch < 0 and ctypes.get_errno() != errno.EACCES:
                sys.exit(f"Cannot watch {folder!r}: {os.strerror(ctypes.get_errno())}")
            self._folders[watch] = folder

    def take(self) -> Iterator[bytes]:
        """The files that were opened, and the folders that were listed, since the last call."""
        with suppress(BlockingIOError):
            while events := os.read(self.descriptor, 1 << 20):
                offset = 0
                while offset < len(events):
                    watch, mask, _, length = _EVENT.unpack_from(events, offset)
                    offset += _EVENT.size + length
                    name = events[offset - length : offset].rstrip(b"\0")
                    if mask & _IN_Q_OVERFLOW:
                        sys.exit("Events were dropped.")
                    # A folder is also opened just to reach what is in it.
                    if (mask & _IN_ACCESS and not name) if mask & _IN_ISDIR else name:
                        yield self._folders[watch] + name


def _walk() -> Iterator[tuple[bytes, os.stat_result]]:
    for folder, folders, names in os.walk(b"."):
        for path in (folder + b"/" + name for name in folders + names):
            with suppress(OSError):
                status = os.lstat(path)
                yield path + b"/" if stat.S_ISDIR(status.st_mode) else path, status


def _was_used_unopened(path: bytes, before: os.stat_result) -> bool:
    """Whether it was moved, removed or given a hard link. A symbolic link is followed with no trace."""
    try:
        now = os.lstat(path)
    except OSError:
        return True
    if stat.S_ISDIR(before.st_mode):
        return False
    is_same = (now.st_ctime_ns, now.st_nlink) == (before.st_ctime_ns, before.st_nlink)
    return stat.S_ISLNK(before.st_mode) or not is_same


def main() -> None:
    """Watches the current directory until stdin closes, and prints what was used."""
    entries = dict(_walk())
    inotify = Inotify([b"./", *(path for path in entries if path.endswith(b"/"))])
    os.listdir()
    if b"./" not in set(inotify.take()):
        sys.exit("This file system does not report reads.")
    print(flush=True)
    used: set[bytes] = set()
    ready = []
    while sys.stdin not in ready:
        ready = select.select([sys.stdin, inotify.descriptor], [], [])[0]
        used.update(inotify.take())
    used.update(path for path, before in entries.items() if _was_used_unopened(path, before))
    sys.stdout.buffer.writelines(path + b"\0" for path in used)


if __name__ == "__main__":
    main()
