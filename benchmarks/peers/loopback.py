"""Peers' servers share the host's network, which spares them Docker's port proxy, and listen on loopback."""

import asyncio
import socket
from contextlib import suppress

HOST = "127.0.0.1"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


async def listening(port: int, patience: float = 300) -> None:
    """Returns within 5 ms of a server's opening its port."""
    async with asyncio.timeout(patience):
        while True:
            with suppress(ConnectionRefusedError), socket.create_connection((HOST, port)):
                return
            await asyncio.sleep(0.005)
