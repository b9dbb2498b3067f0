"""Joins stdin and stdout to the agent's socket: the sandbox's end of the tunnel route.

A host waits for this to start, so it imports only modules that are built in.
"""

import _socket
import _thread
import os
import sys
import time

_READ_BYTES = 256 << 10
_PATIENCE_SECONDS = 10


def relay(address: str) -> int:
    """Copy both ways until either side closes."""
    try:
        connection = _connect("\0" + address[1:] if address.startswith("@") else address)
    except OSError as error:
        print(f"The agent's socket {address} cannot be reached: {error.strerror}", file=sys.stderr)
        return 1
    _thread.start_new_thread(_copy_in, (connection,))
    _copy(connection.fileno(), 1)
    return 0


def _connect(address: str) -> _socket.socket:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        connection = _socket.socket(_socket.AF_UNIX)
        try:
            connection.connect(address)
        except (FileNotFoundError, ConnectionRefusedError):
            connection.close()
            if time.monotonic() > deadline:
                raise
            time.sleep(0.003)
        else:
            return connection


def _copy_in(connection: _socket.socket) -> None:
    _copy(0, connection.fileno())
    os._exit(0)


def _copy(source: int, sink: int) -> None:
    buffer = memoryview(bytearray(_READ_BYTES))
    try:
        while count := os.readv(source, [buffer]):
            written = 0
            while written < count:
                written += os.write(sink, buffer[written:count])
    except OSError:
        return
