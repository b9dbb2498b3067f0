"""The two places where the server goes beneath ASGI, to the client's connection itself."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

OnUpgrade = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


class FlushableProtocol(HttpToolsProtocol):
    """Uvicorn's HTTP protocol, which also gives each request its transport, for `flush`."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"transport": transport}


async def flush(scope: Scope) -> None:
    """Wait until the kernel has all that was sent, so that it outlives this process.

    Raises:
        ClientDisconnect: The connection has closed.
    """
    transport: asyncio.Transport = scope["state"]["transport"]
    # asyncio's TLS transport does not count what it has handed to the one beneath it.
    beneath = getattr(getattr(transport, "_ssl_protocol", None), "_transport", None) or transport
    pause = 0.001
    while not (transport.is_closing() or beneath.is_closing()):
        if not (transport.get_write_buffer_size() or beneath.get_write_buffer_size()):
            return
        await asyncio.sleep(pause)
        pause = min(0.1, pause * 1.5)
    raise ClientDisconnect


async def abort(scope: Scope) -> None:
    """Close a request's connection, so that a response that was cut short does not pass for a whole one."""
    scope["state"]["transport"].abort()
    await asyncio.sleep(0)  # Until uvicorn has heard of it, it would log the unfinished response as a fault.


def upgrade_protocol(on_upgrade: OnUpgrade) -> type[asyncio.Protocol]:
    """A class for uvicorn's `ws` setting, which hands over the raw bytes, the request's head included."""

    class RawUpgrade(asyncio.StreamReaderProtocol):
        def __init__(self, **_: Any) -> None:
            super().__init__(asyncio.StreamReader(), on_upgrade)

    return RawUpgrade
