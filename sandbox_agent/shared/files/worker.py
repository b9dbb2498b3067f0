"""Runs blocking work on a thread of its own, and moves chunks between that thread and the event loop.

A thread serves one job and then ends. A pool would let a few slow transfers hold up all the others.
"""

import asyncio
import contextlib
import errno
import queue
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

ThreadContext = Callable[[], contextlib.AbstractContextManager[object]]
"""A context manager that the thread works within, such as a user's identity."""

_CHUNKS_AHEAD = 4
_CLEANUP_SECONDS = 5


class _AbandonedError(Exception):
    """Unwinds a reader whose input will never end, so that it undoes what is half done."""


def call(work: Callable[[], T], within: ThreadContext = contextlib.nullcontext) -> asyncio.Future[T]:
    """Run `work` on a new thread, inside `within`. Cancelling the future does not stop it."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[T] = loop.create_future()

    def settle(setter: Callable[..., None], value: object) -> None:
        if not future.done():
            setter(value)

    def run() -> None:
        try:
            with within():
                value = work()
            _notify(loop, settle, future.set_result, value)
        except BaseException as error:
            _notify(loop, settle, future.set_exception, error)

    try:
        threading.Thread(target=run, name="farhand-worker", daemon=True).start()
    except RuntimeError:
        raise OSError(errno.EAGAIN, "No thread can start: the limit on processes is reached") from None
    return future


@contextlib.asynccontextmanager
async def producing(
    chunks: Generator[bytes, None, None], within: ThreadContext = contextlib.nullcontext
) -> AsyncIterator[AsyncIterator[bytes]]:
    """Run a blocking generator a few chunks ahead of whoever reads from it."""
    loop = asyncio.get_running_loop()
    ready: asyncio.Queue[bytes | None] = asyncio.Queue()
    wanted: queue.SimpleQueue[bool] = queue.SimpleQueue()
    for _ in range(_CHUNKS_AHEAD):
        wanted.put(True)
    abandoned = False

    def run() -> None:
        with contextlib.closing(chunks):
            for chunk in chunks:
                if not wanted.get() or abandoned:
                    return
                _notify(loop, ready.put_nowait, chunk)

    async def read() -> AsyncIterator[bytes]:
        while (chunk := await ready.get()) is not None:
            wanted.put(True)
            yield chunk
        finished.result()

    finished = call(run, within)
    finished.add_done_callback(lambda _: ready.put_nowait(None))
    try:
        yield read()
    finally:
        abandoned = True
        wanted.put(False)
        await _wait_for_cleanup(finished)


class ChunkConsumer(Generic[T]):
    """Hands chunks to a blocking reader. Its input ends only by `finish`; any other exit unwinds it."""

    def __init__(
        self, reader: Callable[[Iterator[bytes]], T], within: ThreadContext = contextlib.nullcontext
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._chunks: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._room = asyncio.Semaphore(_CHUNKS_AHEAD)
        self._abandoned = False
        self.finished = call(lambda: reader(self._read()), within)
        self.finished.add_done_callback(lambda _: self._room.release())

    async def __aenter__(self) -> "ChunkConsumer[T]":
        return self

    async def __aexit__(self, *_: object) -> None:
        self._abandoned = True
        self._chunks.put(None)
        await _wait_for_cleanup(self.finished)

    async def send(self, chunk: bytes) -> None:
        """Wait for room, and raise the reader's error if it has failed."""
        if self.finished.done():
            self.finished.result()
        else:
            await self._room.acquire()
            self._chunks.put(chunk)

    async def finish(self) -> T:
        """End the reader's input, and return what the reader returns."""
        self._chunks.put(None)
        return await asyncio.shield(self.finished)

    def _read(self) -> Iterator[bytes]:
        while (chunk := self._chunks.get()) is not None and not self._abandoned:
            _notify(self._loop, self._room.release)
            yield chunk
        if self._abandoned:
            raise _AbandonedError


def _notify(loop: asyncio.AbstractEventLoop, callback: Callable[..., None], *arguments: object) -> None:
    with contextlib.suppress(RuntimeError):  # The loop has closed, so nobody is waiting.
        loop.call_soon_threadsafe(callback, *arguments)


async def _wait_for_cleanup(finished: asyncio.Future[T]) -> None:
    # Whatever the thread still raises is a consequence of leaving early.
    finished.add_done_callback(lambda future: future.cancelled() or future.exception())
    if not finished.done():
        # Bounded, since a thread that is stuck in a dead mount cannot be stopped.
        await asyncio.wait([finished], timeout=_CLEANUP_SECONDS)
