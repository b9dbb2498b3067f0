"""The buffer for an operation's streamed input or output, from which a dropped connection can resume."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from sandbox_agent.shared.budget import ByteBudget

WINDOW_BYTES = 8 << 20
CHUNK_BYTES = 1 << 20
_SMALL_CHUNK_BYTES = 16 << 10
_LEAST_WINDOW_BYTES = 4 << 10


class Channel:
    """Keeps bytes until the reader confirms them, and holds the writer up once a window's worth waits.

    While the channels that share a `budget` are over it, each holds its writer up much sooner.
    """

    def __init__(self, budget: ByteBudget | None = None) -> None:
        self._budget = budget
        self._must_confirm = 0
        self._chunks: deque[tuple[int, bytes]] = deque()
        self._changed = asyncio.Event()
        self.size = 0
        """The offset of the next byte to be written."""
        self.confirmed = 0
        """Bytes before this offset can no longer be read."""
        self.ended = False
        """Nothing more is taken. What was written can still be read."""

    @property
    def full(self) -> bool:
        """Whether the writer should wait for the reader."""
        is_behind = self.size - self.confirmed >= WINDOW_BYTES or self.confirmed < self._must_confirm
        return is_behind and not self.ended

    def awaits_confirmation(self, offset: int) -> bool:
        """Whether the budget holds the writer up until the reader confirms this offset, or an earlier one."""
        return self.confirmed < self._must_confirm <= offset

    def leave_budget(self) -> None:
        """Stop counting against the budget. What was written can still be read."""
        if self._budget:
            self._budget.used -= self.size - self.confirmed
            self._budget = None

    async def room(self) -> None:
        """Wait until the channel is not full."""
        while self.full:
            await self._change()

    def append(self, data: bytes) -> None:
        """Add bytes even if the window is full. After the end they are dropped."""
        if self.ended:
            return
        for start in range(0, len(data), CHUNK_BYTES):
            offset, chunk = self.size, data[start : start + CHUNK_BYTES]
            self.size += len(chunk)
            if self._chunks and len(self._chunks[-1][1]) + len(chunk) <= _SMALL_CHUNK_BYTES:
                offset, earlier = self._chunks.pop()
                chunk = earlier + chunk
            self._chunks.append((offset, chunk))
        if budget := self._budget:
            budget.used += len(data)
            if budget.used > budget.limit and self.size - self.confirmed >= _LEAST_WINDOW_BYTES:
                self._must_confirm = self.size
        self._changed.set()

    async def write(self, data: bytes, offset: int | None = None) -> None:
        """Wait for room, and add bytes. Given their offset, repeats are dropped and a gap is a ValueError."""
        await self.room()
        if offset is not None:
            if offset > self.size:
                raise ValueError(f"Bytes from offset {self.size} to {offset} are missing.")
            data = data[self.size - offset :]
        self.append(data)

    def end(self) -> None:
        """Mark the end of the bytes."""
        self.ended = True
        self._changed.set()

    async def read(self, offset: int) -> bytes:
        """Wait for bytes at an offset, and return up to CHUNK_BYTES of them. Returns b"" at the end.

        Raises:
            ValueError: The offset has been confirmed, or lies beyond what was written.
        """
        while offset == self.size and not self.ended:
            await self._change()
        if not self.confirmed <= offset <= self.size:
            raise ValueError(f"Offset {offset} is not between {self.confirmed} and {self.size}.")
        for start, chunk in reversed(self._chunks):
            if start <= offset:
                return chunk[offset - start :]
        return b""

    def confirm(self, offset: int) -> None:
        """Drop all bytes before an offset, which the reader now has."""
        count = max(0, min(offset, self.size) - self.confirmed)
        self.confirmed += count
        if self._budget:
            self._budget.used -= count
        while self._chunks and self._chunks[0][0] + len(self._chunks[0][1]) <= self.confirmed:
            self._chunks.popleft()
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Read to the end, for a reader that never needs a byte twice."""
        while data := await self.read(self.confirmed):
            self.confirm(self.confirmed + len(data))
            yield data

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()
