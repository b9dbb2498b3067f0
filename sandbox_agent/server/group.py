"""Joins the agents of a group under one lease, by a Unix socket that the main agent listens on.

A companion sends a byte whenever its own lease becomes held or free, and stops when the connection closes.
So the group lives while anything holds any member, and no companion outlives the main agent. The main agent
stops listening once all have joined, which is before any command runs: no command can hold the lease.
A companion that cannot join keeps a lease of its own. Pods share no socket, so `pod/anchor.py` joins those.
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


async def share_lease(place: str | int, companions: int, lease: Lease) -> None:
    """Act as the main agent of this many companions, or with none as a companion, until cancelled.

    `place` is the socket's path, or the file descriptor of a connection that has been made already.
    """
    if isinstance(place, int):
        await (hold_for if companions else follow)(socket.socket(fileno=place), lease)
    elif companions:
        await _lead(place, companions, lease)
    else:
        await follow(await _connect(place), lease)


async def hold_for(connection: socket.socket, lease: Lease) -> None:
    """Hold the lease whenever the companion at the other end says that its own is held."""
    connection.setblocking(False)
    is_held = False
    with connection, contextlib.suppress(OSError):
        while news := await asyncio.get_running_loop().sock_recv(connection, 1):
            if is_held != (news == _HELD):
                is_held = not is_held
                (lease.hold if is_held else lease.release)()
    if is_held:
        lease.release()


async def follow(connection: socket.socket, lease: Lease) -> None:
    """Pass the lease on to the main agent at the other end, and end it when that agent has ended."""
    reader, writer = await asyncio.open_connection(sock=connection)
    last = _FREE

    def report(is_held: bool) -> None:
        nonlocal last
        if (news := _HELD if is_held else _FREE) != last and not writer.is_closing():
            writer.write(last := news)

    with contextlib.closing(writer), contextlib.suppress(OSError):
        lease.delegate(report)
        await reader.read()
    lease.expired.set()


async def _lead(path: str, companions: int, lease: Lease) -> None:
    """Accept this many companions, and hold the lease for each."""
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
        await hold_for(await joined.get(), lease)

    with contextlib.suppress(OSError):
        await together(accept(), *(serve_one() for _ in range(companions)))


async def _connect(path: str) -> socket.socket:
    """Connect to the main agent, which may not be listening yet."""
    delay = _FIRST_RETRY_SECONDS
    while True:
        with socket.socket(socket.AF_UNIX) as attempt, contextlib.suppress(OSError):
            attempt.setblocking(False)
            attempt.connect(path)
            return attempt.dup()
        await asyncio.sleep(delay)
        delay = min(delay * 1.2, _LAST_RETRY_SECONDS)
