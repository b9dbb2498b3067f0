import asyncio
import contextlib

import pytest

from harness.proxy.connection import AgentConnection, CallError


async def test_a_call_that_is_still_connecting_ends_when_its_line_is_closed(agent):
    accepted = asyncio.Queue()
    address = agent.folder / "silent"
    line = AgentConnection(address, "token")

    async def write():
        async with line.call(lambda channel: channel.stream_stream("/a/b")) as call:
            await call.write(b"")

    with contextlib.closing(await asyncio.start_unix_server(lambda _, writer: accepted.put(writer), address)):
        writing = asyncio.create_task(write())
        with contextlib.closing(await accepted.get()):
            await line.close()
            await asyncio.wait([writing], timeout=5)
            with pytest.raises(CallError):
                writing.result()
