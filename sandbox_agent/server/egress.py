"""EgressService: the HTTP proxy port on the sandbox's loopback, whose connections are forwarded to a host."""

import asyncio
import contextlib
import itertools
import socket
import struct
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from sandbox_agent.server.router import CallContext, Methods, StatusError, first_request, stream_stream
from sandbox_agent.shared.grpc_library import grpc
from sandbox_agent.shared.streams import READ_BYTES, SocketStream, copy_stream
from sandbox_agent.shared.tasks import together
from sandbox_agent.wire import egress_pb2 as wire

_WAIT_SECONDS = 10
_MAX_CONNECTIONS = 512
"""Each costs a descriptor, which commands need too."""
_UNAVAILABLE = (
    b"HTTP/1.1 503 No Farhand host is carrying this sandbox's traffic\r\n"
    b"Connection: close\r\nContent-Length: 0\r\n\r\n"
)


@dataclass(slots=True)
class _Connection:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    timer: asyncio.TimerHandle = field(init=False)


class EgressService:
    """Accepts commands' connections, announces each on Listen, and copies its bytes over a Carry call."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._waiting: dict[int, _Connection] = {}
        self._carried = 0
        self._arrived = asyncio.Event()

    async def listen(self) -> asyncio.Server:
        """Open a free port on the loopback."""
        return await asyncio.start_server(self._accept, "127.0.0.1", 0, limit=READ_BYTES)

    def methods(self) -> Methods:
        """The service's gRPC handlers."""
        return {
            "Listen": stream_stream(self._announce, wire.ListenRequest, wire.ListenResponse),
            "Carry": stream_stream(self._carry, wire.CarryRequest, wire.CarryResponse),
        }

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._waiting) + self._carried >= _MAX_CONNECTIONS:
            writer.transport.abort()
            return
        number = next(self._numbers)
        connection = self._waiting[number] = _Connection(reader, writer)
        connection.timer = asyncio.get_running_loop().call_later(_WAIT_SECONDS, self._give_up, number)
        self._arrived.set()

    def _give_up(self, number: int) -> None:
        writer = self._waiting.pop(number).writer
        writer.write(_UNAVAILABLE)
        writer.close()

    async def _announce(self, _: AsyncIterator[wire.ListenRequest], context: CallContext) -> None:
        announced = 0
        while True:
            if number := next((number for number in self._waiting if number > announced), 0):
                await context.write(wire.ListenResponse(connection=number))
                announced = number
            else:
                self._arrived.clear()
                await self._arrived.wait()

    async def _carry(self, requests: AsyncIterator[wire.CarryRequest], context: CallContext) -> None:
        first = await first_request(requests)
        if not (connection := self._waiting.pop(first.connection, None)):
            raise StatusError(grpc.StatusCode.NOT_FOUND, "No such connection is waiting.")
        connection.timer.cancel()
        self._carried += 1
        command = SocketStream(connection.reader, connection.writer)
        host = _CarryStream(first, requests, context)
        try:
            await together(copy_stream(command, host), copy_stream(host, command))
        except BaseException as error:
            _reset(connection.writer)
            if not isinstance(error, OSError):
                raise
            raise StatusError(grpc.StatusCode.ABORTED, "The connection was reset.") from None
        finally:
            self._carried -= 1
            connection.writer.close()


def proxy_variables(server: asyncio.Server, no_proxy: str) -> dict[str, str]:
    """The environment variables that send commands to the proxy port, in both upper and lower case."""
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    lower = {"http_proxy": url, "https_proxy": url, "no_proxy": no_proxy}
    return lower | {name.upper(): value for name, value in lower.items()} | {"NODE_USE_ENV_PROXY": "1"}


class _CarryStream:
    """The host's end of a connection: a Carry call as a ByteSource and a ByteSink."""

    def __init__(
        self, first: wire.CarryRequest, later: AsyncIterator[wire.CarryRequest], context: CallContext
    ) -> None:
        self._first: wire.CarryRequest | None = first
        self._later = later
        self._context = context
        self._has_ended = False

    async def receive(self) -> bytes:
        while not self._has_ended:
            request, self._first = self._first or await anext(self._later, None), None
            if request is None:
                raise ConnectionResetError
            self._has_ended = request.end
            if data := request.data:
                return data
        return b""

    async def send(self, data: bytes) -> None:
        await self._context.write(wire.CarryResponse(data=data))

    async def end(self) -> None:
        await self._context.write(wire.CarryResponse(end=True))


def _reset(writer: asyncio.StreamWriter) -> None:
    """Close a connection with a TCP reset. A plain close would pass for the end of a download."""
    with contextlib.suppress(OSError):
        linger = struct.pack("ii", True, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
    writer.transport.abort()
