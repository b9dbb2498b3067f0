"""Turns files into a stream of tar bytes.

It keeps regular files, folders and symbolic links, with their permissions and their times to the second.
"""

import errno
import os
import stat
import tarfile
from collections.abc import Generator, Iterable, Iterator

from sandbox_agent.shared.files import CHUNK_BYTES
from sandbox_agent.shared.files.listing import VANISHED, join_chunks, look_up, walk
from sandbox_agent.shared.files.reading import READ_FLAGS, require_regular

_JOINED_BYTES = 256 << 10
"""Small files go in smaller chunks, so that the other end starts on them soon."""
_UNSIZED_BYTES = 4 << 20
_END = bytes(2 * tarfile.BLOCKSIZE)


def pack(path: str) -> Generator[bytes, None, None]:
    """Yield a tar of a folder's content, after an entry named ".", or of one file by its base name."""
    return join_chunks(_whole(path), _JOINED_BYTES)


def pack_members(root: str, members: Iterable[bytes]) -> Generator[bytes, None, None]:
    """Yield a tar archive of these entries of a folder, without their children. Missing ones are skipped."""
    folder = os.fsencode(root)
    return join_chunks(_entries(folder, look_up(folder, members)), _JOINED_BYTES)


def _whole(path: str) -> Iterator[bytes]:
    root, status = os.fsencode(path), os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        yield _header(b".", status, tarfile.DIRTYPE)
        yield from _entries(root, walk(root))
    else:
        require_regular(status, path)
        yield from _file(os.open(root, READ_FLAGS), os.path.basename(root), status, attempts=1)
        yield _END


def _entries(root: bytes, entries: Iterable[tuple[bytes, os.stat_result]]) -> Iterator[bytes]:
    for name, status in entries:
        path = root + b"/" + name
        try:
            if stat.S_ISREG(status.st_mode):
                yield from _file(os.open(path, READ_FLAGS | os.O_NOFOLLOW), name, status)
            elif stat.S_ISDIR(status.st_mode):
                yield _header(name, status, tarfile.DIRTYPE)
            elif stat.S_ISLNK(status.st_mode):
                yield _header(name, status, tarfile.SYMTYPE, link=os.readlink(path))
        except VANISHED:
            continue
    yield _END


def _file(descriptor: int, name: bytes, status: os.stat_result, attempts: int = 3) -> Iterator[bytes]:
    """Yield a file's entry. If it shrinks meanwhile it is padded and sent again, since a later entry wins."""
    try:
        while missing := (yield from _content(descriptor, name, status)):
            if not (attempts := attempts - 1):
                raise OSError(errno.EAGAIN, "The file shrank while it was being read", os.fsdecode(name))
            for start in range(0, missing, CHUNK_BYTES):
                yield bytes(min(CHUNK_BYTES, missing - start))
            os.lseek(descriptor, 0, os.SEEK_SET)
            status = os.fstat(descriptor)
    finally:
        os.close(descriptor)


def _content(descriptor: int, name: bytes, status: os.stat_result) -> Generator[bytes, None, int]:
    """Yield a file's header and bytes. Returns how many bytes the entry still lacks."""
    size = status.st_size
    data = os.read(descriptor, min(size + 1, CHUNK_BYTES))
    if len(data) != min(size, CHUNK_BYTES):
        # It has changed, or its stated size is not its length, as under /proc: go by what it holds.
        while len(data) < _UNSIZED_BYTES and (more := os.read(descriptor, CHUNK_BYTES)):
            data += more
        size = len(data) if len(data) < _UNSIZED_BYTES else max(len(data), os.fstat(descriptor).st_size)
    yield _header(name, status, tarfile.REGTYPE, size)
    yield data
    left, padding = size - len(data), -size % tarfile.BLOCKSIZE
    while left:
        if not (data := os.read(descriptor, min(left, CHUNK_BYTES))):
            return left + padding
        left -= len(data)
        yield data
    yield bytes(padding)
    return 0


def _header(name: bytes, status: os.stat_result, kind: bytes, size: int = 0, link: bytes = b"") -> bytes:
    entry = tarfile.TarInfo(name.decode("utf-8", "surrogateescape"))
    entry.type = kind
    entry.size = size
    entry.mode = stat.S_IMODE(status.st_mode)
    entry.mtime = status.st_mtime_ns // 10**9
    entry.linkname = link.decode("utf-8", "surrogateescape")
    return entry.tobuf(tarfile.GNU_FORMAT, "utf-8", "surrogateescape")
