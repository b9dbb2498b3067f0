"""Two-way byte streams, and the one loop that copies between them, with half-close and back-pressure."""

import asyncio
from contextlib import suppress
from typing import Protocol

from sandbox_agent.shared.tasks import together

READ_BYTES = 256 << 10
"""The most that `SocketStream.receive` returns at once."""
_LAST_BYTES_SECONDS = 5


class ByteSource(Protocol):
    """The reading side of a stream. A broken one raises OSError."""

    async def receive(self) -> bytes:
        """Wait for the next bytes. Returns b"" at the end."""


class ByteSink(Protocol):
    """The writing side of a stream. A broken one raises OSError."""

    async def send(self, data: bytes) -> None:
        """Send bytes, waiting while the reader is behind."""

    async def end(self) -> None:
        """Tell the reader that no more bytes follow. The other direction stays open."""


async def copy_stream(source: ByteSource, sink: ByteSink) -> None:
    """Copy until the source ends, and then end the sink. Nothing is read until the last bytes are sent."""
    while data := await source.receive():
        await sink.send(data)
    await sink.end()


class Duplex(ByteSource, ByteSink, Protocol):
    """Both sides of a stream."""


async def join_streams(first: Duplex, second: Duplex) -> None:
    """Copy both ways until both have ended. Raises OSError if either stream breaks.

    A peer may answer and close without reading all that it is sent. So after a BrokenPipeError, what it
    sent is still passed on, for a few seconds.
    """

    async def copy(source: Duplex, sink: Duplex, done: asyncio.Event, other_done: asyncio.Event) -> None:
        try:
            await copy_stream(source, sink)
        except BrokenPipeError:
            done.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(other_done.wait(), _LAST_BYTES_SECONDS)
            raise
        done.set()

    there, back = asyncio.Event(), asyncio.Event()
    await together(copy(first, second, there, back), copy(second, first, back, there))


class SocketStream:
    """An asyncio connection as a ByteSource and a ByteSink."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def receive(self) -> bytes:
        """Wait for up to READ_BYTES. Returns b"" at the end."""
        return await self._reader.read(READ_BYTES)

    async def send(self, data: bytes) -> None:
        """Send bytes, waiting while the peer is behind."""
        self._writer.write(data)
        await self._writer.drain()

    async def end(self) -> None:
        """Shut down the sending direction."""
        with suppress(OSError):  # The peer may have closed already, having sent all that it had to.
            self._writer.write_eof()

    async def aclose(self) -> None:
        """Close the connection, once what is buffered has been sent."""
        self._writer.close()
