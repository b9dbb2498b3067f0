"""The stdio of a process in a pod, as a stream of bytes."""

import json
from collections.abc import Awaitable, Callable

import aiohttp

PROTOCOLS = ("v5.channel.k8s.io", "v4.channel.k8s.io")
_STDIN, _STDOUT, _STATUS = b"\0", b"\1", b"\3"
_FRAME_BYTES = 256 << 10
"""Some proxies reset a stream at a frame of over 1 MiB."""


class ExecStream:
    """A `ByteStream` over an exec's WebSocket, where each message's first byte names its channel."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse, close: Callable[[], Awaitable[None]]) -> None:
        self._socket = socket
        self._close = close
        self.failure = ""
        """What the cluster said of a process that could not start, or ended badly."""

    async def receive(self) -> bytes:
        while (message := await self._socket.receive()).type is aiohttp.WSMsgType.BINARY:
            channel, data = message.data[:1], message.data[1:]
            if channel == _STDOUT and data:
                return bytes(data)
            if channel == _STATUS and data:
                self.failure = json.loads(data).get("message", "")
                break
        return b""

    async def send(self, data: bytes) -> None:
        for start in range(0, len(data), _FRAME_BYTES):
            await self._socket.send_bytes(_STDIN + data[start : start + _FRAME_BYTES])

    async def end(self) -> None:
        """Do nothing: the process sees the end of its stdin when the stream is closed."""

    async def aclose(self) -> None:
        await self._close()
