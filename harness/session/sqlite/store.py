"""`SqliteStore`: sessions in SQLite tables, with a lock file and a pipe for each one's writer."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager
from functools import cache, partial
from pathlib import Path
from sqlite3 import Connection
from typing import TYPE_CHECKING

from harness.concurrency import to_completion
from harness.home import state_folder
from harness.locks import SESSION_LOCKS
from harness.session import errors
from harness.session.sqlite import reserve, tables
from harness.session.sqlite.database import Database
from harness.session.sqlite.writers import WakeupPipe, Writers
from harness.session.store import Branch, SessionWriter
from harness.session.summary import SessionInfo, Summary

if TYPE_CHECKING:
    from harness.session.inputs import Input
    from harness.session.items import Item
    from harness.session.sqlite.codec import Codecs


@cache
def _codecs() -> Codecs:
    """Listing sessions needs no item, and so no pydantic."""
    from harness.session.sqlite.codec import Codecs

    return Codecs()


class SqliteStore:
    """The default `SessionStore`. Several processes can use it at once.

    Args:
        folder: A directory on a local disk, in whose `store/` the files go. By default, the state directory.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        root = Path(state_folder() if folder is None else folder).absolute() / "store"
        self.path = root / "sessions.db"
        self._database = Database(self.path)
        self._writers = Writers(root / SESSION_LOCKS)

    async def create(
        self,
        session_id: str,
        *,
        folder: str,
        items: Sequence[Item],
        summary: Summary,
        branch: Branch | None = None,
    ) -> None:
        records = [_codecs().items.encode(item) for item in items]
        created = time.time()

        def create(db: Connection) -> None:
            tables.create(db, session_id, folder, created, summary, branch)
            tables.append(db, session_id, records, summary)

        await asyncio.wrap_future(self._database.write(create))

    @asynccontextmanager
    async def write(self, session_id: str) -> AsyncIterator[SessionWriter]:
        key, lock = await self._lock(session_id)
        with lock:
            with self._database.explaining_errors():
                writer = _Writer(self._database, session_id, key, self._writers.listen(key))
            try:
                yield writer
            finally:
                await _release_after(writer.close(), lock.pop_all())

    async def read(self, session_id: str) -> Sequence[Item]:
        records = await self._database.read(lambda db: tables.history(db, session_id))
        return await _codecs().items.decode(records, session_id)

    async def post(self, session_id: str, arrival: Input) -> None:
        record = _codecs().inputs.encode(arrival)

        def wake(posted: Future[int]) -> None:
            if not posted.cancelled() and posted.exception() is None:
                self._writers.wake(posted.result())

        posting = self._database.write(lambda db: tables.post(db, session_id, arrival.id, record))
        # As a callback, so that mail that commits is announced even if its sender was cancelled.
        posting.add_done_callback(wake)
        await asyncio.wrap_future(posting)

    async def info(self, session_id: str) -> SessionInfo:
        return (await self._database.read(lambda db: tables.infos(db, self._writers, session_id)))[0]

    async def sessions(self) -> Sequence[SessionInfo]:
        return await self._database.read(lambda db: tables.infos(db, self._writers))

    async def remove(self, session_id: str) -> None:
        key, lock = await self._lock(session_id)
        removal = None
        try:
            try:
                removal = self._database.write(lambda db: tables.remove(db, session_id))
                await asyncio.wrap_future(removal)
            except errors.StoreFullError:
                await self._database.make_room()
                removal = self._database.write(lambda db: tables.remove(db, session_id, limit=0))
                await asyncio.wrap_future(removal)
                await self._drop_items_in_steps()
            self._writers.forget(key)
        except errors.StoreFullError as error:
            raise errors.StoreFullError(
                f"The disk of {self.path} is too full even to delete from it. Free a few megabytes by other "
                f"means, and then remove session {session_id} again, or any other if it is no longer listed."
            ) from error
        finally:
            await _release_after(removal, lock)

    def release_reserve(self) -> None:
        """If the store's disk is full, free the room that the store has set aside on it."""
        if reserve.is_full(self.path.parent):
            reserve.release(self.path)

    async def aclose(self) -> None:
        await self._database.aclose()

    async def _drop_items_in_steps(self) -> None:
        """A deletion takes about as much room as it frees, so on a full disk each step pays for the next."""
        while True:
            step = partial(tables.drop_items, limit=await self._database.make_room() // 8)
            if not await asyncio.wrap_future(self._database.write(step)):
                return

    async def _lock(self, session_id: str) -> tuple[int, ExitStack]:
        """Take the session's lock. Returns its key, and a stack to close in order to release the lock."""
        key = await self._key(session_id)
        with ExitStack() as lock:
            with self._database.explaining_errors():
                lock.enter_context(self._writers.locked(key, session_id))
            # Whoever held the lock before may have removed the session.
            if await self._key(session_id) != key:
                raise errors.not_found(session_id)
            return key, lock.pop_all()

    async def _key(self, session_id: str) -> int:
        return (await self._database.read(lambda db: tables.find(db, session_id))).key


class _Writer:
    def __init__(self, database: Database, session_id: str, key: int, wakeup_pipe: WakeupPipe) -> None:
        self._database = database
        self._session_id = session_id
        self._key = key
        self._wakeup_pipe = wakeup_pipe
        self._woken = asyncio.Event()
        self._appends: list[Future[None]] = []
        self._closed = False
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(wakeup_pipe, self._wake)

    async def append(self, items: Sequence[Item], summary: Summary) -> None:
        self._check_open()
        records = [_codecs().items.encode(item) for item in items]
        append = self._database.write(lambda db: tables.append(db, self._session_id, records, summary))
        self._appends = [*(earlier for earlier in self._appends if not earlier.done()), append]
        await asyncio.wrap_future(append)

    async def mail(self, start: int, *, wait: bool = False) -> Sequence[Input]:
        while True:
            self._check_open()
            # Taken before the read, so that a wake-up during it is not missed.
            woken = self._woken
            records = await self._database.read(lambda db: tables.mail(db, self._key, start))
            if records or not wait:
                return await _codecs().inputs.decode(records, self._session_id)
            await woken.wait()

    def close(self) -> Future[None] | None:
        """Returns the last append that is still under way, its caller having been cancelled."""
        self._closed = True
        self._loop.remove_reader(self._wakeup_pipe)
        self._wakeup_pipe.close()
        self._woken.set()
        return next((append for append in reversed(self._appends) if not append.done()), None)

    def _wake(self) -> None:
        self._wakeup_pipe.drain()
        self._woken.set()
        self._woken = asyncio.Event()

    def _check_open(self) -> None:
        if self._closed:
            raise errors.writer_closed(self._session_id)


async def _release_after(write: Future[None] | None, lock: ExitStack) -> None:
    """A write that outlives its cancelled caller keeps the lock, or the next writer could miss it."""
    if write is None or write.done():
        lock.close()
        return
    released: Future[None] = Future()
    released.set_running_or_notify_cancel()

    def release(_: Future[None]) -> None:
        lock.close()
        released.set_result(None)

    write.add_done_callback(release)
    await to_completion(asyncio.wrap_future(released))
