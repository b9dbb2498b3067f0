"""Carries HTTP requests and WebSockets to a server in a sandbox, over Farhand's own connection to it."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

import h11
from starlette.requests import Request
from starlette.types import Send

from harness.integrations.e2b.access import TRAFFIC_HEADER
from harness.integrations.e2b.errors import ApiError
from harness.integrations.e2b.hosted import HostedSandbox
from harness.sandbox import PortConnection
from sandbox_agent.shared.tasks import race

Headers = Iterable[tuple[bytes, bytes]]

_OURS = {TRAFFIC_HEADER.encode(), b"e2b-sandbox-id", b"e2b-sandbox-port"}
_HOP_BY_HOP = {b"connection", b"keep-alive", b"proxy-authorization", b"te", b"trailer", b"upgrade", b"expect"}


async def forward_request(hosted: HostedSandbox, port: int, request: Request, send: Send) -> None:
    """Pass one request on, and stream its response back."""
    scope, http = request.scope, h11.Connection(h11.CLIENT)
    target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
    headers = [pair for pair in _inward(hosted, port, scope["headers"]) if pair[0] not in _HOP_BY_HOP]

    async def send_request() -> None:
        head = h11.Request(
            method=request.method, target=target, headers=[*headers, (b"connection", b"close")]
        )
        with suppress(BrokenPipeError):  # The server may answer before it has read all.
            await connection.send(http.send(head))
            async for chunk in request.stream():
                if chunk:
                    await connection.send(http.send(h11.Data(chunk)))
            await connection.send(http.send(h11.EndOfMessage()))
        while (await request.receive())["type"] != "http.disconnect":
            pass

    try:
        async with _connected(hosted, port) as connection:
            await race(send_request(), _relay_response(http, connection, send))
    except h11.LocalProtocolError as error:
        raise ApiError(400, f"The request cannot be passed on: {error}") from None
    except (h11.RemoteProtocolError, ConnectionError):
        raise ApiError(502, f"The server on port {port} gave no valid HTTP response") from None


async def forward_upgrade(
    hosted: HostedSandbox,
    port: int,
    head: h11.Request,
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    """Pass on a request to open a WebSocket. If it is accepted, carry all bytes until either side closes."""
    http = h11.Connection(h11.CLIENT)
    asked = h11.Request(method=head.method, target=head.target, headers=_inward(hosted, port, head.headers))

    async def inward() -> None:
        while chunk := await reader.read(64 << 10):
            await connection.send(chunk)

    async def outward() -> None:
        while chunk := await connection.receive():
            writer.write(chunk)
            await writer.drain()

    async with _connected(hosted, port) as connection:
        await connection.send(http.send(asked) + http.send(h11.EndOfMessage()))
        # Any other answer would leave a proxy in front free to send other clients' requests down this pipe.
        answer = await _next_event(http, connection)
        if not (isinstance(answer, h11.InformationalResponse) and answer.status_code == 101):
            raise ApiError(502, f"The server on port {port} did not accept the WebSocket")
        lines = [b"HTTP/1.1 101 Switching Protocols", *map(b": ".join, answer.headers.raw_items())]
        writer.write(b"\r\n".join(lines) + b"\r\n\r\n" + http.trailing_data[0])
        await race(inward(), outward())


async def _relay_response(http: h11.Connection, connection: PortConnection, send: Send) -> None:
    while True:
        match await _next_event(http, connection):
            case h11.Response(status_code=status, headers=headers) if status < 600:
                dropped = _HOP_BY_HOP | {b"transfer-encoding"}
                if any(name == b"transfer-encoding" for name, _ in headers):
                    dropped.add(b"content-length")
                kept = [pair for pair in headers if pair[0] not in dropped]
                await send({"type": "http.response.start", "status": status, "headers": kept})
            case h11.Data(data=data):
                await send({"type": "http.response.body", "body": bytes(data), "more_body": True})
            case h11.InformationalResponse():
                continue
            case h11.EndOfMessage():
                await send({"type": "http.response.body", "body": b""})
                return
            case _:
                raise ConnectionResetError


async def _next_event(http: h11.Connection, connection: PortConnection) -> object:
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(await connection.receive())
    return event


@asynccontextmanager
async def _connected(hosted: HostedSandbox, port: int) -> AsyncIterator[PortConnection]:
    try:
        connection = await (await hosted.box()).connect(port)
    except ConnectionRefusedError:
        raise ApiError(502, f"The sandbox is running, but the port is not open: {port}") from None
    try:
        yield connection
    finally:
        await connection.reset()


def _inward(hosted: HostedSandbox, port: int, headers: Headers) -> list[tuple[bytes, bytes]]:
    kept = [(name, value) for name, value in headers if name not in _OURS]
    if mask := hosted.record.plan.network.host_mask:
        host = mask.replace("${PORT}", str(port)).encode()
        return [(name, host if name == b"host" else value) for name, value in kept]
    return kept
