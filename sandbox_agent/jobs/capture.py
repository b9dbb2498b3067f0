"""Holds commands' output in the agent, within one budget of memory for all of them.

A stream's head and tail start in memory. When the budget is spent, the stream that needs more moves to an
unlinked file. Only if no disk has room is it cut to a short head and tail, which the host sees as a gap.
Holding commands up instead would deadlock those that wait for each other, and stall all while no host reads.
"""

import errno
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress

from sandbox_agent.shared.budget import ByteBudget
from sandbox_agent.shared.files.mounts import kinds_by_device
from sandbox_agent.shared.output import OutputBuffer

FREE_BYTES = 64 << 10
"""What each stream may hold in memory outside the budget."""
_COPY_BYTES = 1 << 20
_IN_MEMORY = (b"tmpfs", b"ramfs")


class OutputStorage:
    """Where captured output may go: memory, and then the first of `folders` that is on a disk."""

    def __init__(self, memory_bytes: int, disk_bytes: int, folders: Sequence[str]) -> None:
        self.memory = ByteBudget(memory_bytes)
        self.disk = ByteBudget(disk_bytes)
        self._most_disk_bytes = disk_bytes
        self._folders = folders

    def open_file(self) -> int:
        """Return the descriptor of a new, unlinked file on a disk. Raises OSError if none can be made."""
        kinds = kinds_by_device()
        for folder in self._folders:
            with suppress(OSError):
                if kinds.get(os.stat(folder).st_dev) not in _IN_MEMORY:
                    disk = os.statvfs(folder)
                    path = f"{folder}/.farhand-output-{os.urandom(8).hex()}"
                    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
                    with suppress(FileNotFoundError):
                        os.unlink(path)
                    # The other half is for the commands' own files.
                    half = (disk.f_bavail * disk.f_frsize + self.disk.used) // 2
                    self.disk.limit = min(self._most_disk_bytes, half)
                    return descriptor
        raise OSError(errno.EROFS, "No folder on a disk can be written")


class _OutputFile:
    """An OutputBuffer in a file: the head, and after it the tail as a ring."""

    def __init__(self, descriptor: int, head_limit: int, tail_limit: int) -> None:
        self.descriptor = descriptor
        self._head_limit = head_limit
        self._tail_limit = tail_limit
        self.size = 0

    @property
    def kept(self) -> int:
        return min(self.size, self._head_limit + self._tail_limit)

    def append(self, data: bytes) -> None:
        """If this raises OSError, `size` is unchanged."""
        rest = memoryview(data)
        for position, count in self._spans(self.size, self.size + len(data)):
            if os.pwrite(self.descriptor, rest[:count], position) < count:
                raise OSError(errno.ENOSPC, "The disk is full")
            rest = rest[count:]
        self.size += len(data)

    def pieces(self, offset: int, limit: int) -> Iterator[tuple[int, bytes]]:
        head_end = min(self.size, self._head_limit)
        for start, end in ((0, head_end), (max(head_end, self.size - self._tail_limit), self.size)):
            start = max(start, offset)
            if (end := min(end, start + limit)) > start:
                limit -= end - start
                spans = self._spans(start, end)
                yield start, b"".join(os.pread(self.descriptor, count, position) for position, count in spans)

    def _spans(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Where the stream's bytes between two offsets lie in the file, as (position, count) pairs."""
        if start < self._head_limit:
            yield start, min(end, self._head_limit) - start
            start = self._head_limit
        while start < end and self._tail_limit:
            around = (start - self._head_limit) % self._tail_limit
            count = min(end - start, self._tail_limit - around)
            yield self._head_limit + around, count
            start += count


class OutputCapture:
    """The head and the tail of one stream, in memory or on disk. `close` releases what it has reserved."""

    __slots__ = ("_budget", "_head_limit", "_reserved", "_storage", "_store", "_tail_limit", "size")

    def __init__(self, head_limit: int, tail_limit: int, storage: OutputStorage) -> None:
        self._head_limit = head_limit
        self._tail_limit = tail_limit
        self._storage = storage
        self._store: OutputBuffer | _OutputFile = OutputBuffer(head_limit, tail_limit)
        self._budget = storage.memory
        self._reserved = 0
        self.size = 0
        """The offset of the next byte: all that was written, kept or not."""

    @property
    def kept(self) -> int:
        """How many bytes can still be read."""
        return self._store.kept

    @property
    def in_memory(self) -> int:
        """How many of the kept bytes are in memory."""
        return self._store.kept if isinstance(self._store, OutputBuffer) else 0

    def append(self, data: bytes) -> None:
        """Add output, moving to disk or cutting the stream short if there is no room."""
        needed = min(self.size + len(data), self._head_limit + self._tail_limit) - FREE_BYTES
        try:
            if needed > self._reserved:
                self._grow(needed)
            self._store.append(data)
        except OSError:
            self._cut(len(data))
            self._store.append(data)
        self.size += len(data)

    def pieces(self, offset: int, limit: int) -> Iterator[tuple[int, bytes]]:
        """As `OutputBuffer.pieces`. What a failing disk does not give back is a gap."""
        with suppress(OSError):
            yield from self._store.pieces(offset, limit)

    def leave_memory_budget(self) -> None:
        """Stop counting against the memory for running commands. Nothing may be appended after this."""
        if self._budget is self._storage.memory:
            self._budget.used -= self._reserved
            self._reserved = 0

    def close(self) -> None:
        """Release the memory or the file. The output may no longer be readable."""
        if self._reserved:
            self._replace(OutputBuffer(0, 0), self._storage.memory, 0)

    def _grow(self, needed: int) -> None:
        """Raises OSError if neither memory nor a disk has room."""
        if self._budget.take(needed - self._reserved):
            self._reserved = needed
        elif isinstance(self._store, OutputBuffer):
            self._spill(needed)
        else:
            raise OSError(errno.EDQUOT, "Output has used its share of the disk")

    def _spill(self, needed: int) -> None:
        file = _OutputFile(self._storage.open_file(), self._head_limit, self._tail_limit)
        try:
            if self._storage.disk.used + needed > self._storage.disk.limit:
                raise OSError(errno.EDQUOT, "Output has used its share of the disk")
            # A stream that still grows has dropped nothing yet.
            while file.size < self.size:
                for _, data in self._store.pieces(file.size, _COPY_BYTES):
                    file.append(data)
        except OSError:
            os.close(file.descriptor)
            raise
        self._replace(file, self._storage.disk, needed)

    def _cut(self, overwritten: int) -> None:
        """Keep only a short head and tail. A failed write may have overwritten the tail's oldest bytes."""
        head, tail = min(self._head_limit, FREE_BYTES // 2), min(self._tail_limit, FREE_BYTES // 2)
        short = OutputBuffer(head, tail)
        last = self.size - min(tail, self._tail_limit - overwritten)
        for offset, data in (*self.pieces(0, head), *self.pieces(last, tail), (self.size, b"")):
            short.place(offset, data)
        self._head_limit, self._tail_limit = head, tail
        self._replace(short, self._storage.memory, 0)

    def _replace(self, store: OutputBuffer | _OutputFile, budget: ByteBudget, reserved: int) -> None:
        if isinstance(self._store, _OutputFile):
            with suppress(OSError):
                os.close(self._store.descriptor)
        self._budget.used -= self._reserved
        budget.used += reserved
        self._store, self._budget, self._reserved = store, budget, reserved
