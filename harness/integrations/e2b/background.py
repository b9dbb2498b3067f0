"""`Background`, the owner of the server's tasks that no request waits for."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from harness.errors import HarnessError
from sandbox_agent.shared.tasks import stop

logger = logging.getLogger(__name__)


class Background:
    """Runs tasks until it is closed. An error in one is logged, and ends no other."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[object]] = set()

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[object]:
        """Start a task."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._finished)
        return task

    def repeat(self, work: Callable[[], Awaitable[object]], seconds: float) -> None:
        """Call `work` again and again, with a pause before each call."""

        async def loop() -> None:
            while True:
                await asyncio.sleep(seconds)
                try:
                    await work()
                except Exception as error:
                    _report(error)

        self.spawn(loop())

    async def aclose(self) -> None:
        """Cancel all tasks, and wait for them."""
        while self._tasks:
            await stop(list(self._tasks))

    def _finished(self, task: asyncio.Task[object]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            _report(error)


def _report(error: BaseException) -> None:
    logger.warning("%s", error, exc_info=None if isinstance(error, HarnessError) else error)
