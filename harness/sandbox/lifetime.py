"""Tools for things that must be cleaned up."""

import asyncio
import contextvars
import sys
import threading
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Executor, Future
from contextlib import nullcontext
from queue import SimpleQueue
from typing import Any, Generic, Self, TypeVar

import anyio

T = TypeVar("T")


async def to_completion(work: Awaitable[T]) -> T:
    """Await work to its end, and only then give way to a cancellation.

    A shielded scope would not do: `Task.cancel`, and so Ctrl-C and `asyncio.timeout`, goes through it.
    """
    task = asyncio.ensure_future(work)
    cancellation = None
    # The first scope loads most of anyio. Until that has happened, there is none to be shielded from.
    with anyio.CancelScope(shield=True) if "anyio.abc" in sys.modules else nullcontext():
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation:
        raise cancellation from task.exception()
    return task.result()


async def in_thread(work: Callable[[], T], executor: Executor | None = None) -> T:
    try:
        result = asyncio.get_running_loop().run_in_executor(executor, work)
    except RuntimeError:
        if threading.main_thread().is_alive():
            raise
        # Executors close before `atexit` runs, which is where many programs destroy their sandboxes.
        return work()
    return await result


class DaemonThread:
    """For work that may never end. Neither a cancellation nor the program's exit waits for it."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()

    def __enter__(self) -> Self:
        threading.Thread(target=contextvars.copy_context().run, args=[self._serve], daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._jobs.put(None)

    async def run(self, work: Callable[[], T]) -> T:
        outcome: Future[T] = Future()
        self._jobs.put((work, outcome))
        return await asyncio.wrap_future(outcome)

    def _serve(self) -> None:
        for work, outcome in iter(self._jobs.get, None):
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(work())
                except BaseException as error:
                    outcome.set_exception(error)


class Opening(Generic[T]):
    """Await it to get the thing and close it yourself, or use `async with`."""

    def __init__(self, begin: Callable[[], Awaitable[T]], end: Callable[[T], Awaitable[None]]) -> None:
        self._begin = begin
        self._end = end

    def __await__(self) -> Generator[Any, None, T]:
        return self._begin().__await__()

    async def __aenter__(self) -> T:
        self._opened = await self._begin()
        return self._opened

    async def __aexit__(self, *exception: object) -> None:
        await self._end(self._opened)
