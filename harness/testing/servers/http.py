"""A minimal HTTP/1.1 server on loopback, the base of the test model servers."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Self

from anyio.from_thread import start_blocking_portal

from sandbox_agent.shared.tasks import stop

_FILLER_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class HttpResponse:
    """A response whose body is sent in chunks."""

    status: int
    chunks: Sequence[bytes]
    headers: dict[str, str] = field(default_factory=dict)
    drop: bool = False
    """Close the connection in place of ending the body."""
    filler: bytes = b""
    """Send this again and again in place of ending the body."""


class HttpServer(ABC):
    """Serves on a free loopback port: with `async with` on the running loop, or with `with` on a thread."""

    port: int

    def __init__(self) -> None:
        self.abandoned = 0
        """How many clients hung up before their answer."""
        self._clients: set[asyncio.Task[None]] = set()
        self._errors: list[Exception] = []

    @abstractmethod
    async def respond(self, path: str, headers: dict[str, str], body: bytes) -> HttpResponse:
        """Answer one request. An exception from here is raised again when the server's block ends."""

    async def __aenter__(self) -> Self:
        self._listener = await asyncio.start_server(self._accept, "127.0.0.1", 0, backlog=1024, limit=1 << 22)
        self.port = self._listener.sockets[0].getsockname()[1]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._listener.close()
        await stop(self._clients)
        if self._errors:
            raise self._errors[0]

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            stack.enter_context(portal.wrap_async_context_manager(self))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        client = asyncio.create_task(self._serve(reader, writer))
        self._clients.add(client)
        client.add_done_callback(self._clients.discard)
        client.add_done_callback(lambda _: writer.close())

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip().split("\r\n")
                headers = {
                    name.lower(): value.strip() for name, _, value in (x.partition(":") for x in lines)
                }
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                response = await self._unless_abandoned(reader, first.split()[1], headers, body)
                if response is None:
                    return
                writer.write(_serialise(response))
                await writer.drain()
                while response.filler:
                    await asyncio.sleep(_FILLER_SECONDS)
                    writer.write(_chunk(response.filler))
                    await writer.drain()
                if response.drop:
                    return

    async def _unless_abandoned(
        self, reader: asyncio.StreamReader, path: str, headers: dict[str, str], body: bytes
    ) -> HttpResponse | None:
        answer = asyncio.create_task(self.respond(path, headers, body))
        hang_up = asyncio.create_task(reader.read(1))
        try:
            await asyncio.wait((answer, hang_up), return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
            hang_up.cancel()
            outcome, _ = await asyncio.gather(answer, hang_up, return_exceptions=True)
        if isinstance(outcome, Exception):
            self._errors.append(outcome)
            return HttpResponse(400, [b"The test server's script failed."])
        if isinstance(outcome, BaseException):
            self.abandoned += 1
            return None
        return outcome


def _serialise(response: HttpResponse) -> bytes:
    headers = {"content-type": "application/json", "transfer-encoding": "chunked", **response.headers}
    head = f"HTTP/1.1 {response.status} \r\n" + "".join(f"{k}: {v}\r\n" for k, v in headers.items()) + "\r\n"
    chunks = [*response.chunks] if response.drop or response.filler else [*response.chunks, b""]
    return head.encode() + b"".join(map(_chunk, chunks))


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)
