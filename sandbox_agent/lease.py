"""Stops a sandbox that nobody attends."""

import asyncio


class Lease:
    """Runs out once nothing has held it for `seconds`. Clients and running operations hold it."""

    def __init__(self, seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._seconds = seconds
        self._holds = 0
        self._timer: asyncio.TimerHandle | None = None
        self.expired = asyncio.Event()
        self._restart()

    def hold(self) -> None:
        self._holds += 1
        self._restart()

    def release(self) -> None:
        self._holds -= 1
        self._restart()

    def set(self, seconds: float) -> None:
        self._seconds = seconds
        self._restart()

    def _restart(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if self._holds else self._loop.call_later(self._seconds, self.expired.set)
