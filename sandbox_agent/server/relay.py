"""Joins stdin and stdout to the agent's socket: the sandbox's end of the tunnel route.

A host waits for this to start, so it imports only small modules written in C.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import fcntl
import os
import sys
import time

_READ_BYTES = 256 << 10
_WAIT_SECONDS = 10


def relay(address: str) -> int:
    """Copy both ways until either side closes."""
    try:
        connection = _connect("\0" + address[1:] if address.startswith("@") else address)
    except OSError as error:
        print(f"The agent's socket {address} cannot be reached: {error.strerror}", file=sys.stderr)
        return 1
    for descriptor in (0, connection.fileno()):
        _continue_on_input(descriptor)
    _thread.start_new_thread(_copy_in, (connection,))
    _copy(connection.fileno(), 1)
    return 0


def _connect(address: str) -> _socket.socket:
    deadline = time.monotonic() + _WAIT_SECONDS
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


def _continue_on_input(descriptor: int) -> None:
    """Have the kernel send SIGCONT when bytes arrive, since a command may stop every process it sees."""
    if sys.platform == "linux":
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, _signal.SIGCONT)
            fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_ASYNC)
        except OSError:  # Under a kernel that cannot, the host's pings find a stopped relay out.
            return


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
