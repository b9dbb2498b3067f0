"""A stream of bytes that outlives the connections that carry it. Feed and Fetch use it, one each way.

The sender numbers bytes by offset, and keeps each until the receiver confirms it. After a dropped
connection it starts again from the offset that the receiver names. The receiver drops what it has
seen. Only a chunk that says so ends the bytes.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator

from sandbox_agent.wire import sandbox_pb2 as wire

CHUNK_BYTES = 256 << 10
"""Copying a chunk holds up the event loop, and with it every command; so chunks are small."""

WINDOW_BYTES = 4 << 20
"""How much may wait for confirmation before the source is held up."""


class GapError(Exception):
    """The two ends disagree about the offset, so that bytes would be lost."""


class Sender:
    def __init__(self) -> None:
        self._kept = bytearray()
        self._confirmed = 0
        self._start = 0
        self._ended = False
        self._changed = asyncio.Event()

    async def fill(self, source: AsyncIterable[bytes]) -> None:
        """Take all of the source, as fast as the receiver confirms it, and then mark the end."""
        async for data in source:
            for start in range(0, len(data), CHUNK_BYTES):
                while len(self._kept) >= WINDOW_BYTES:
                    await self._change()
                self._kept += memoryview(data)[start : start + CHUNK_BYTES]
                self.confirm(self._confirmed)
        self._ended = True
        self._changed.set()

    def confirm(self, offset: int) -> None:
        """The offset may lie ahead of the source, if an earlier sender got further with the same bytes."""
        self._confirmed = max(self._confirmed, offset)
        count = min(self._confirmed - self._start, len(self._kept))
        del self._kept[:count]
        self._start += count
        self._changed.set()

    async def chunks(self, offset: int) -> AsyncIterator[wire.Chunk]:
        """The bytes from an offset on, for one connection. Small writes that wait share a chunk."""
        if offset < self._start:
            raise GapError(f"The bytes before offset {self._start} were delivered, and are gone.")
        self.confirm(offset)
        while True:
            offset = max(offset, self._confirmed)
            skip = offset - self._start
            data = bytes(memoryview(self._kept)[skip : skip + CHUNK_BYTES])
            end = self._ended and skip + len(data) >= len(self._kept)
            if data or end:
                yield wire.Chunk(offset=offset, data=data, end=end)
                offset += len(data)
            else:
                await self._change()
            if end:
                return

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()


class Receiver:
    def __init__(self) -> None:
        self.offset = 0
        self.ended = False

    def accept(self, chunk: wire.Chunk) -> bytes:
        """The part of a chunk that is new."""
        if chunk.offset > self.offset:
            raise GapError(f"A chunk starts at offset {chunk.offset}, but {self.offset} is next.")
        if self.ended:
            return b""
        data = chunk.data[self.offset - chunk.offset :]
        self.offset += len(data)
        self.ended = chunk.end
        return data
