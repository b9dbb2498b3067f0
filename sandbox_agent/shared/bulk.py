"""The sending end of Feed and of Fetch: a channel's bytes as numbered chunks, with an explicit end."""

from collections.abc import AsyncIterator
from typing import TypeVar

from sandbox_agent.shared.channel import Channel
from sandbox_agent.wire import sandbox_pb2 as wire

_Message = TypeVar("_Message", wire.FeedRequest, wire.FetchResponse)


async def chunks(channel: Channel, offset: int, kind: type[_Message]) -> AsyncIterator[_Message]:
    """Yield a channel's bytes from an offset on, as messages for one call. The last has `end` set.

    Raises:
        ValueError: The channel no longer has the offset, or never had.
    """
    while data := await channel.read(offset):
        # Filled in place: a message that is given a chunk copies it, slowly.
        message = kind()
        message.chunk.offset, message.chunk.data = offset, data
        if isinstance(message, wire.FetchResponse):
            message.confirm = channel.awaits_confirmation(offset + len(data))
        yield message
        # The receiver may be further on, if an earlier sender gave it the same bytes.
        offset = max(offset + len(data), channel.confirmed)
    yield kind(chunk=wire.Chunk(offset=offset, end=True))
