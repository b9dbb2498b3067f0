"""The host's one way to run blocking work in a thread, and its one way to finish despite cancellation."""

import asyncio
import contextvars
import sys
import threading
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Generic, ParamSpec, TypeVar

from sandbox_agent.shared.files import worker

T = TypeVar("T")
P = ParamSpec("P")

_THREADS = ThreadPoolExecutor(64, thread_name_prefix="farhand")
"""Threads start on demand. asyncio's own pool has so few that waits for locks could use it up."""
_abandoned = contextvars.ContextVar[Future[None] | None]("abandoned", default=None)


async def to_completion(work: Awaitable[T]) -> T:
    """Await `work` to its end and return its result. A cancellation that comes meanwhile is raised then.

    An anyio shield alone would not do: `Task.cancel`, and so Ctrl-C and `asyncio.timeout`, goes through it.
    """
    task = asyncio.ensure_future(work)
    cancellation = None
    with _anyio_shield():
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancellation = error
    if cancellation:
        raise cancellation from task.exception()
    return task.result()


async def in_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call a blocking function in a worker thread, with the caller's context variables.

    A cancelled caller leaves at once and the function runs on, unless the call is given to `to_completion`.
    """
    return await in_executor(_THREADS, partial(function, *args, **kwargs))


async def finish_in_thread(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """As `in_thread`, but a cancelled caller waits for the function to end."""
    return await to_completion(in_thread(function, *args, **kwargs))


async def in_executor(executor: Executor, work: Callable[[], T]) -> T:
    """As `in_thread`, in a pool that limits one kind of work."""
    try:
        result = asyncio.get_running_loop().run_in_executor(executor, contextvars.copy_context().run, work)
    except RuntimeError:
        if threading.main_thread().is_alive():
            raise
        # Executors close before `atexit` runs, which is where many programs destroy their sandboxes.
        return work()
    return await result


async def in_daemon_thread(work: Callable[[], T]) -> T:
    """As `in_thread`, for work that may never end: it uses up no pool, and no exit waits for it."""
    context, abandoned = contextvars.copy_context(), Future[None]()
    context.run(_abandoned.set, abandoned)
    try:
        return await worker.call(partial(context.run, work))
    except asyncio.CancelledError:
        abandoned.set_result(None)
        raise


def when_abandoned(end_work: Callable[[], object]) -> None:
    """In work that `in_daemon_thread` runs, have `end_work` called once its caller is cancelled."""
    if abandoned := _abandoned.get():
        abandoned.add_done_callback(lambda _: end_work())


def _anyio_shield() -> AbstractContextManager[object]:
    """Keeps out the cancel scopes of a host that uses anyio. Until anyio is loaded, there can be none."""
    return sys.modules["anyio"].CancelScope(shield=True) if "anyio.abc" in sys.modules else nullcontext()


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
