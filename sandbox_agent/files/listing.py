"""Walks a folder without following links, and describes what is in it."""

import os
import stat
from collections.abc import Container, Generator, Iterable, Iterator

from sandbox_agent.files import ContentError

VANISHED = (FileNotFoundError, NotADirectoryError)
"""Commands run during a walk, so any entry may be gone by the time that it is looked at."""

_RECORDS_CHUNK_BYTES = 32 << 10


def walk(
    root: bytes, skip_paths: Container[bytes] = (), skip_names: Container[bytes] = ()
) -> Iterator[tuple[bytes, os.stat_result]]:
    """Yield each entry's relative path and status, a folder before its content."""
    folders = [b""]
    while folders:
        prefix = folders.pop()
        try:
            entries = os.scandir(os.path.join(root, prefix))
        except VANISHED:
            if not prefix:
                raise
            continue
        with entries:
            for entry in entries:
                if entry.name in skip_names:
                    continue
                try:
                    status = entry.stat(follow_symlinks=False)
                except VANISHED:
                    continue
                path = prefix + entry.name
                if stat.S_ISDIR(status.st_mode) and path not in skip_paths:
                    folders.append(path + b"/")
                yield path, status


def look_up(root: bytes, members: Iterable[bytes]) -> Iterator[tuple[bytes, os.stat_result]]:
    """As `walk`, for chosen entries. Those that are missing, or lie behind a link, are skipped."""
    os.stat(root + b"/")
    real_folders = {b""}

    def is_real(folder: bytes) -> bool:
        """Whether no link lies on the way to it."""
        unknown = []
        while folder not in real_folders:
            unknown.append(folder)
            folder = os.path.dirname(folder)
        for folder in reversed(unknown):
            if not stat.S_ISDIR(os.lstat(root + b"/" + folder).st_mode):
                return False
            real_folders.add(folder)
        return True

    for member in members:
        if not is_plain_relative(member):
            raise ContentError(f"{os.fsdecode(member)!r} is not a plain path inside the folder")
        try:
            if is_real(os.path.dirname(member)):
                yield member, os.lstat(root + b"/" + member)
        except VANISHED:
            continue


def is_plain_relative(path: bytes) -> bool:
    """Whether a path names something under a folder, in its one plain spelling."""
    return b"\0" not in path and {b"", b".", b".."}.isdisjoint(path.split(b"/"))


def list_files(
    root: str, skip_paths: Container[bytes], skip_names: Container[bytes]
) -> Generator[bytes, None, None]:
    records = (
        b"%o %d %d %d %b\0" % (status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns, path)
        for path, status in walk(os.fsencode(root), skip_paths, skip_names)
        if stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode)
    )
    return gather(records, _RECORDS_CHUNK_BYTES)


def gather(pieces: Iterable[bytes], size: int) -> Generator[bytes, None, None]:
    """Join small pieces into chunks of about `size`. A piece that large passes with no copy."""
    held: list[bytes] = []
    total = 0
    for piece in pieces:
        held.append(piece)
        total += len(piece)
        if total >= size:
            yield b"".join(held)
            held, total = [], 0
    if total:
        yield b"".join(held)
