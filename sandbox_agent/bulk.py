"""The sending end of Feed and of Fetch: a channel's bytes as numbered chunks, with an explicit end."""

from collections.abc import AsyncIterator

from sandbox_agent.channel import Channel
from sandbox_agent.wire import sandbox_pb2 as wire


async def chunks(channel: Channel, offset: int) -> AsyncIterator[wire.Chunk]:
    """For one connection. Raises ValueError if the channel no longer has the offset, or never had."""
    while data := await channel.read(offset):
        yield wire.Chunk(offset=offset, data=data)
        # The receiver may be further on, if an earlier sender gave it the same bytes.
        offset = max(offset + len(data), channel.confirmed)
    yield wire.Chunk(offset=offset, end=True)
