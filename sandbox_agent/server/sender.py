"""Writes a stream's messages, one at a time, in the very step that makes them."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from sandbox_agent.shared.tasks import start_now, stop

_Message = TypeVar("_Message")


class Sender(Generic[_Message]):
    """A task that waited for news would send it a pass of the loop later, behind whatever else is due."""

    def __init__(self, write: Callable[[_Message], Awaitable[None]]) -> None:
        self._write = write
        self._take: Callable[[], _Message | None] | None = None
        self._is_writing = False
        self._writer: asyncio.Task[None] | None = None
        self._failed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def send(self, take: Callable[[], _Message | None]) -> None:
        """Write all that `take` gives, now and after each `wake`. Ends only by raising what a write does."""
        self._take = take
        try:
            self.wake()
            await self._failed
        finally:
            self._take = None
            await stop([self._writer] if self._writer else [])

    def wake(self) -> None:
        if self._take and not self._is_writing:
            self._is_writing = True
            self._writer = start_now(self._drain(self._take))

    async def _drain(self, take: Callable[[], _Message | None]) -> None:
        try:
            while message := take():
                await self._write(message)
            self._is_writing = False
        except Exception as error:
            if not self._failed.done():
                self._failed.set_exception(error)
