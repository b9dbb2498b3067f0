"""Takes a command's connection with the Carry call, from an agent too old to know the Accept operation."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from harness.proxy import ProxyManager
from harness.proxy.connection import messages
from sandbox_agent.wire import egress_pb2 as wire
from sandbox_agent.wire.egress_pb2_grpc import EgressServiceStub


class CarriedConnection:
    """A command's connection to the proxy, as a Duplex. It receives only while `wait` runs."""

    def __init__(self, call: Any) -> None:
        self._call = call
        self._received: asyncio.Queue[bytes] = asyncio.Queue(1)
        self._has_ended = False

    async def wait(self) -> None:
        """Read the call until it has ended well. It is read all the time, so that a reset shows at once."""
        responses: AsyncIterator[wire.CarryResponse] = messages(self._call)
        async for response in responses:
            if response.data:
                await self._received.put(response.data)
            if response.end:
                await self._received.put(b"")

    async def receive(self) -> bytes:
        data = b"" if self._has_ended else await self._received.get()
        self._has_ended = not data
        return data

    async def send(self, data: bytes) -> None:
        await self._call.write(wire.CarryRequest(data=data))

    async def end(self) -> None:
        await self._call.write(wire.CarryRequest(end=True))


@asynccontextmanager
async def carried(proxy: ProxyManager, number: int) -> AsyncIterator[CarriedConnection]:
    """Take an announced connection. Leaving the block resets it, unless both sides have ended."""
    async with proxy.bulk_connection.call(lambda channel: EgressServiceStub(channel).Carry) as call:
        await call.write(wire.CarryRequest(connection=number))
        yield CarriedConnection(call)
