"""Writes a resource's input in order, each piece whole or not at all."""

import asyncio
import os


class InputQueue:
    """Owns the file descriptor of a process's stdin, and holds what has yet to go into it."""

    def __init__(self, descriptor: int | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._descriptor = descriptor
        self._unsent = bytearray()
        self._turn = asyncio.Lock()
        self._drained = asyncio.Event()
        self._drained.set()
        self.is_open = descriptor is not None
        """More input is taken."""

    async def write(self, data: bytes, *, end: bool = False) -> None:
        """Wait for earlier input to go, and then `put` this."""
        async with self._turn:
            if data:
                await self._drained.wait()
            self.put(data, end=end)

    def put(self, data: bytes, *, end: bool = False) -> None:
        """Add input at once, unless stdin is closed. With `end`, close it once all has been sent."""
        if self.is_open:
            self.is_open = not end
            self._unsent += data
            self._send()

    @property
    def is_blocked(self) -> bool:
        """Whether input waits for the process to read."""
        return bool(self._unsent)

    def close(self) -> None:
        """Close stdin now, and drop what has not been sent."""
        self.is_open = False
        self._unsent.clear()
        self._send()

    def _send(self) -> None:
        if self._descriptor is None:
            return
        try:
            if self._unsent:
                del self._unsent[: os.write(self._descriptor, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # Nothing reads it any more.
            self.is_open = False
            self._unsent.clear()
        if self._unsent:
            self._drained.clear()
            self._loop.add_writer(self._descriptor, self._send)
            return
        if not self._drained.is_set():
            self._drained.set()
            self._loop.remove_writer(self._descriptor)
        if not self.is_open:
            os.close(self._descriptor)
            self._descriptor = None
