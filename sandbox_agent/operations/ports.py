"""Finds the TCP ports on which the sandbox's commands listen.

Linux sends no event for a new listener, so a host that waits for one has the agent look again and again.
That happens on a thread, and only while a host waits.
"""

import asyncio
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress

from sandbox_agent.jobs.job import LocalJob
from sandbox_agent.operations.context import OperationContext
from sandbox_agent.shared.files import worker
from sandbox_agent.wire import sandbox_pb2 as wire

_POLL_SECONDS = 0.5
_LISTEN = "0A"
_REACHABLE = ("0.0.0.0", "127.0.0.1", "::", "::1", "::ffff:127.0.0.1", "::ffff:0.0.0.0")
"""A server on one of these takes connections to 127.0.0.1 or ::1."""


async def list_ports(job: LocalJob, _context: OperationContext) -> wire.Result:
    """Return the listening ports, at once or when they differ from those that the host knows."""
    request = job.operation.list_ports
    own = await worker.call(_own_sockets)
    while True:
        numbers = await worker.call(
            lambda: sorted({port for port, inode in _listeners() if inode not in own})
        )
        if not request.HasField("known") or numbers != list(request.known.numbers):
            return wire.Result(ports=wire.Ports(numbers=numbers))
        await asyncio.sleep(_POLL_SECONDS)


def _own_sockets() -> set[int]:
    """The inodes of the agent's own sockets, one of which may be the proxy port."""
    inodes = set()
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if (target := os.readlink(f"/proc/self/fd/{name}")).startswith("socket:["):
                inodes.add(int(target[len("socket:[") : -1]))
    return inodes


def _listeners() -> Iterator[tuple[int, int]]:
    """The port and the inode of each listening socket that the loopback leads to."""
    for table, family in (("/proc/net/tcp", socket.AF_INET), ("/proc/net/tcp6", socket.AF_INET6)):
        with suppress(FileNotFoundError), open(table) as lines:
            for fields in (line.split() for line in lines if f" {_LISTEN} " in line):
                address, _, port = fields[1].partition(":")
                if fields[3] == _LISTEN and _address(family, address) in _REACHABLE:
                    yield int(port, 16), int(fields[9])


def _address(family: int, digits: str) -> str:
    """The kernel prints an address as 32-bit words, each in the processor's byte order."""
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    return socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words))
