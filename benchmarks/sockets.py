"""A server that sends as many bytes as it is asked for, and a client that times it from another process."""

import asyncio
import sys
from contextlib import suppress

from benchmarks.programs import output
from harness.bench.sampling import Probe, expect
from harness.concurrency import in_thread

SERVER_PORT = 5000
SERVER = (
    "python3",
    "-c",
    f"""
import os, socket
block, listener = os.urandom(1 << 20), socket.create_server(("", {SERVER_PORT}))
while True:
    with listener.accept()[0] as client:
        for _ in range(int(client.recv(32) or 0) >> 20):
            client.sendall(block)
""",
)
_CLIENT = """
import socket, sys, time
host, port, size = sys.argv[1:]
buffer, received, began = bytearray(1 << 20), 0, time.perf_counter()
with socket.create_connection((host, port)) as server:
    server.sendall(size.encode())
    while count := server.recv_into(buffer):
        received += count
print(received, time.perf_counter() - began)
"""


def download(address: tuple[str, int], size: int) -> Probe:
    """Times one connection that carries `size` bytes, which is a whole number of MiB."""

    async def probe() -> float:
        words = (sys.executable, "-I", "-c", _CLIENT, *map(str, (*address, size)))
        received, seconds = (await in_thread(output, *words)).split()
        expect(int(received), size, "The size of a download")
        return float(seconds)

    return probe


async def wait_until_served(address: tuple[str, int]) -> None:
    """Both kinds of port take a connection before the server behind them listens."""
    async with asyncio.timeout(60):
        while True:
            with suppress(ConnectionError):
                reader, writer = await asyncio.open_connection(*address)
                try:
                    writer.write(b"%d" % (1 << 20))
                    if await reader.read():
                        return
                finally:
                    writer.close()
            await asyncio.sleep(0.05)
