"""The stdio of a process in a container, as a stream of bytes on the event loop."""

from __future__ import annotations

import contextlib
import logging
import socket
import ssl
import struct
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio

from harness.concurrency import in_executor
from sandbox_agent.shared.streams import READ_BYTES

if TYPE_CHECKING:
    import docker

logger = logging.getLogger(__name__)

_HEADER = struct.Struct(">BxxxL")
_STDOUT = 1


class ProcessStream:
    """A `ByteStream` to a process. It takes off the header that Docker puts on each piece of output."""

    def __init__(self, connection: _Connection | _BlockingConnection, early: bytes = b"") -> None:
        self._connection = connection
        self._unread = bytearray(early)
        self.send = connection.send
        self.aclose = connection.aclose
        self.stderr = b""
        """The last of what `receive` has passed over."""

    async def receive(self) -> bytes:
        while not (stdout := self._take_frames()):
            if not (data := await self._connection.receive()):
                break
            self._unread += data
        return stdout

    async def end(self) -> None:
        """Do nothing: the process sees the end of its stdin when the stream is closed."""

    def _take_frames(self) -> bytes:
        stdout = []
        start = 0
        while len(self._unread) - start >= _HEADER.size:
            stream, size = _HEADER.unpack_from(self._unread, start)
            end = start + _HEADER.size + size
            if end > len(self._unread):
                break
            if stream == _STDOUT:
                stdout.append(self._unread[end - size : end])
            else:
                self.stderr = (self.stderr + self._unread[end - size : end])[-2000:]
            start = end
        del self._unread[:start]
        return b"".join(stdout)


def open_exec(api: docker.APIClient, container: str, argv: Sequence[str]) -> ProcessStream:
    """Run a program in a container, and return a stream to its stdin and stdout. This blocks."""
    made = api.exec_create(container, list(argv), stdin=True, stderr=False)
    return _stream_from(api.exec_start(made["Id"], socket=True))


def open_stderr(api: docker.APIClient, container: str) -> ProcessStream:
    """Attach to a container's stderr. This blocks."""
    return _stream_from(api.attach_socket(container, {"stderr": 1, "stream": 1}))


def _stream_from(raw: Any) -> ProcessStream:
    """Wrap what docker-py calls a socket: a file on a socket, a TLS socket, or an SSH channel."""
    inner = getattr(raw, "_sock", raw)
    if not isinstance(inner, socket.socket):
        return ProcessStream(_BlockingConnection(raw))
    inner.setblocking(False)
    # Whatever arrived along with the response's headers lies in the HTTP client's buffer.
    early = b""
    with contextlib.suppress(ssl.SSLWantReadError):
        early = raw._response.raw._fp.fp.read1()
    return ProcessStream(_Connection(inner, raw._response), early)


class _Connection:
    """Reads and writes a non-blocking socket on the event loop."""

    def __init__(self, connection: socket.socket, response: Any) -> None:
        self._socket = connection
        self._response = response

    async def receive(self) -> bytes:
        while True:
            try:
                return self._socket.recv(READ_BYTES)
            except (BlockingIOError, ssl.SSLWantReadError):
                await anyio.wait_readable(self._socket)

    async def send(self, data: bytes) -> None:
        left = memoryview(data)
        while left:
            try:
                left = left[self._socket.send(left) :]
            except (BlockingIOError, ssl.SSLWantWriteError):
                await anyio.wait_writable(self._socket)

    async def aclose(self) -> None:
        self._response.close()
        self._socket.close()


class _BlockingConnection:
    """Reads and writes a blocking SSH channel, with a thread for each direction."""

    def __init__(self, channel: Any) -> None:
        channel.settimeout(None)
        self._channel = channel
        self._threads = ThreadPoolExecutor(2, thread_name_prefix="farhand-stream")

    async def receive(self) -> bytes:
        data: bytes = await in_executor(self._threads, partial(self._channel.recv, READ_BYTES))
        return data

    async def send(self, data: bytes) -> None:
        await in_executor(self._threads, partial(self._channel.sendall, data))

    async def aclose(self) -> None:
        self._channel.close()
        self._threads.shutdown(wait=False)
