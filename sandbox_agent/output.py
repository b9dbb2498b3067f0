"""Keeps the head and the tail of a stream of bytes, in bounded memory.

Both ends use it. The agent appends what a command prints, and reads from the offset that a host
names. The host places each piece at the offset that it came with, where a jump means that the agent
dropped bytes. Once the stream ends, the two hold the same head and the same tail.
"""

from collections.abc import Iterator


class OutputBuffer:
    __slots__ = ("_head", "_head_limit", "_tail", "_tail_limit", "size")

    def __init__(self, head_limit: int, tail_limit: int) -> None:
        self._head_limit = head_limit
        self._tail_limit = tail_limit
        self._head = bytearray()
        self._tail = bytearray()
        self.size = 0
        """The offset of the next byte: all that was written, kept or not."""

    @property
    def head(self) -> bytes:
        return bytes(self._head)

    @property
    def tail(self) -> bytes:
        return bytes(self._tail)

    @property
    def content(self) -> bytes:
        """The head and then the tail, copied only once."""
        return b"".join((self._head, self._tail))

    @property
    def kept(self) -> int:
        return len(self._head) + len(self._tail)

    @property
    def dropped(self) -> int:
        """How many bytes are missing between the head and the tail."""
        return self.size - self.kept

    def append(self, data: bytes) -> None:
        room = self._head_limit - self.size if self.size == len(self._head) else 0
        if room:
            self._head += data[:room]
        if room < len(data):
            self._tail += data[room:]
            del self._tail[: max(0, len(self._tail) - self._tail_limit)]
        self.size += len(data)

    def place(self, offset: int, data: bytes) -> None:
        """Take bytes that start at an offset, less any that were taken before."""
        if offset > self.size:
            self._tail.clear()
            self.size = offset
        self.append(data[self.size - offset :])

    def pieces(self, offset: int = 0, limit: int | None = None) -> Iterator[tuple[int, bytes]]:
        """What is kept from an offset on, up to a count of bytes, as at most two (offset, data) pairs."""
        left = self.kept if limit is None else limit
        for start, part in ((0, self._head), (self.size - len(self._tail), self._tail)):
            skip = max(0, offset - start)
            if data := bytes(part[skip : skip + left]):
                left -= len(data)
                yield start + skip, data
