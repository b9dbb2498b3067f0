"""Joins the agents of a group under one lease, by a Unix socket that the main agent listens on.

A companion sends a byte whenever its own lease becomes held or free, and stops when the connection closes.
So the group lives while anything holds any member, and no companion outlives the main agent. The main agent
stops listening once all have joined, which is before any command runs: no command can hold the lease.
A companion that cannot join keeps a lease of its own.
"""

import asyncio
import contextlib
import os
import socket

from sandbox_agent.server.lease import Lease
from sandbox_agent.shared.tasks import together

_HELD, _FREE = b"1", b"0"
_FIRST_RETRY_SECONDS = 0.01
_LAST_RETRY_SECONDS = 1.0


async def share_lease(path: str, companions: int, lease: Lease) -> None:
    """Act as the main agent of this many companions, or with none as a companion, until cancelled."""
    await (_lead(path, companions, lease) if companions else _follow(path, lease))


async def _lead(path: str, companions: int, lease: Lease) -> None:
    """Accept this many companions, and hold the lease for each while it says that it is held."""
    loop = asyncio.get_running_loop()
    joined: asyncio.Queue[socket.socket] = asyncio.Queue()

    async def accept() -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        with socket.create_server(path, family=socket.AF_UNIX, backlog=companions) as listener:
            listener.setblocking(False)
            for _ in range(companions):
                joined.put_nowait((await loop.sock_accept(listener))[0])

    async def serve_one() -> None:
        is_held = False
        with await joined.get() as connection, contextlib.suppress(OSError):
            while news := await loop.sock_recv(connection, 1):
                if is_held != (news == _HELD):
                    is_held = not is_held
                    (lease.hold if is_held else lease.release)()
        if is_held:
            lease.release()

    with contextlib.suppress(OSError):
        await together(accept(), *(serve_one() for _ in range(companions)))


async def _follow(path: str, lease: Lease) -> None:
    """Join the main agent, pass the lease on to it, and end the lease when that agent has ended."""
    delay = _FIRST_RETRY_SECONDS
    while True:
        try:
            reader, writer = await asyncio.open_unix_connection(path)
            break
        except OSError:
            await asyncio.sleep(delay)
            delay = min(delay * 1.2, _LAST_RETRY_SECONDS)
    last = _FREE

    def report(is_held: bool) -> None:
        nonlocal last
        if (news := _HELD if is_held else _FREE) != last and not writer.is_closing():
            writer.write(last := news)

    with contextlib.closing(writer), contextlib.suppress(OSError):
        lease.delegate(report)
        await reader.read()
    lease.expired.set()
