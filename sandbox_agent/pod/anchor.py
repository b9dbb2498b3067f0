"""The anchor: the one process of a Job that owns all the objects of a group, and ends with its lease.

Every agent of the group connects to it, since services on different networks may not reach each other. To the
companions it plays the main agent, and to the main agent one companion (see `server/group.py`). It exits when
the main agent's connection closes. The companions then stop, and the cluster deletes all that the Job owns.
"""

import asyncio
import socket
import time
from contextlib import suppress

from sandbox_agent.pod.probe import open_listener
from sandbox_agent.server.group import follow, hold_for
from sandbox_agent.server.lease import Lease
from sandbox_agent.shared.pod import ANCHOR_PORT, JOIN_SECONDS
from sandbox_agent.shared.tasks import stop

_WELCOME = b"+"
_TRY_SECONDS = 0.5
_GREETING_SECONDS = 10
_PROBES = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 18}
"""A peer whose node has died is given up after five minutes, which is when the cluster evicts its pod."""


def anchor(wait_seconds: float, ids: list[str]) -> int:
    """Serve the agents with these ids, of which the first is the main one, until the group has ended."""
    joined = _accept(ids, time.monotonic() + wait_seconds)
    asyncio.run(_pass_lease_on(joined.pop(ids[0]), list(joined.values())))
    return 0


def join(address: str, sandbox_id: str) -> socket.socket:
    """Connect to an anchor. It keeps trying, since a network policy takes a moment to let it through."""
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        try:
            connection = socket.create_connection((address, ANCHOR_PORT), _TRY_SECONDS)
            break
        except OSError as error:
            if time.monotonic() > deadline:
                raise OSError(f"it cannot reach its group's anchor at {address} ({error})") from None
            time.sleep(0.05)
    connection.settimeout(_GREETING_SECONDS)
    connection.sendall(sandbox_id.encode())
    if connection.recv(1) != _WELCOME:
        raise OSError("its group's anchor turned it away")
    return _keep_alive(connection)


def _accept(ids: list[str], deadline: float) -> dict[str, socket.socket]:
    """Wait for each agent, and then stop listening. No command has run by then, so none can join."""
    joined: dict[str, socket.socket] = {}
    with open_listener(ANCHOR_PORT) as listener:
        while len(joined) < len(ids):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("The group did not start in time.")
            listener.settimeout(left)
            with suppress(OSError), listener.accept()[0] as connection:
                connection.settimeout(_GREETING_SECONDS)
                name = connection.recv(64).decode(errors="replace")
                if name in ids and name not in joined:
                    connection.sendall(_WELCOME)
                    joined[name] = _keep_alive(connection.dup())
    return joined


def _keep_alive(connection: socket.socket) -> socket.socket:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _PROBES.items():
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


async def _pass_lease_on(main: socket.socket, companions: list[socket.socket]) -> None:
    lease = Lease(JOIN_SECONDS)
    holders = [asyncio.create_task(hold_for(companion, lease)) for companion in companions]
    try:
        await follow(main, lease)
    finally:
        await stop(holders)
