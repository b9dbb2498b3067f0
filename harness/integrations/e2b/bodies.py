"""Reads request bodies within their limits."""

import asyncio
import zlib
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress

from starlette.types import Message, Receive

from harness.integrations.e2b import settings
from harness.integrations.e2b.errors import ApiError

_CHUNK_BYTES = 256 << 10
_DISCARD_SECONDS = 1.0


def too_large(limit: int) -> ApiError:
    """The error for a body that is over its limit."""
    return ApiError(413, f"The body is larger than {limit >> 20} MiB")


def limited(receive: Receive, limit: int) -> Receive:
    """Wrap an ASGI `receive`, to raise a 413 once the body is over `limit` bytes, and a 408 if it stalls."""
    size, is_whole = 0, False

    async def counting() -> Message:
        nonlocal size, is_whole
        try:
            async with asyncio.timeout(None if is_whole else settings.STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            raise ApiError(408, f"The body stalled for {settings.STALL_SECONDS:g} s") from None
        is_whole = not message.get("more_body")
        size += len(message.get("body", b""))
        if size > limit:
            raise too_large(limit)
        return message

    return counting


class RequestBody:
    """An ASGI `receive` that knows whether the body has been read to its end."""

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._is_whole = False

    async def __call__(self) -> Message:
        message = await self._receive()
        self._is_whole = not message.get("more_body")
        return message

    async def discard(self) -> None:
        """Read what is left, for a moment. An SDK that is refused while it still sends may lose the reply."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while not self._is_whole:
                    await self()


async def gunzip(chunks: AsyncIterable[bytes], limit: int) -> AsyncIterator[bytes]:
    """Decompress in small pieces. Raises a 413 past `limit` bytes, and a 400 for a damaged stream."""
    inflater, size = zlib.decompressobj(wbits=31), 0
    async for chunk in chunks:
        while chunk:
            if inflater.eof:  # A gzip stream may have several members.
                inflater = zlib.decompressobj(wbits=31)
            try:
                piece = inflater.decompress(chunk, _CHUNK_BYTES)
            except zlib.error:
                raise ApiError(400, "The body is not valid gzip") from None
            chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if (size := size + len(piece)) > limit:
                raise too_large(limit)
            if piece:
                yield piece
    if not inflater.eof:
        raise ApiError(400, "The gzip body is cut short")
