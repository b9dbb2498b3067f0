"""Reads regular files, and refuses the kinds that could block or never end."""

import errno
import os
import stat
from collections.abc import Generator
from io import BufferedReader

from sandbox_agent.shared.files import CHUNK_BYTES

READ_FLAGS = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY

_SPECIAL = {
    stat.S_IFIFO: "a named pipe (FIFO)",
    stat.S_IFSOCK: "a socket",
    stat.S_IFCHR: "a device",
    stat.S_IFBLK: "a device",
}


def require_regular(status: os.stat_result, path: str) -> None:
    """Raise OSError, naming the kind of file, unless this is the status of a regular file."""
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    if not stat.S_ISREG(status.st_mode):
        kind = _SPECIAL.get(stat.S_IFMT(status.st_mode), "a special file")
        raise OSError(errno.EINVAL, f"Is {kind}, not a regular file", path)


def open_regular(path: str) -> BufferedReader:
    """Open a regular file for reading. Raises OSError for any other kind."""
    # Looked at first, because merely opening a FIFO releases a writer that waits for its real reader.
    require_regular(os.stat(path), path)
    return open(path, "rb", opener=lambda name, _: os.open(name, READ_FLAGS))


def read_start(path: str, size: int) -> bytes:
    """Return at most the first `size` bytes of a regular file."""
    with open_regular(path) as file:
        # A read allocates all that it asks for, and a stated size can be wrong, as under /proc.
        expected = min(size, os.fstat(file.fileno()).st_size + 1)
        data = file.read(expected) or b""
        return data + (file.read(size - expected) or b"") if len(data) == expected else data


def read_chunks(path: str) -> Generator[bytes, None, None]:
    """Yield all of a regular file, in chunks."""
    with open_regular(path) as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
