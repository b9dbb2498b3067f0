"""Runs transactions off the event loop.

A durable commit costs one sync of the disk, however much it holds. So one thread does all the writing,
and commits together whatever queued up during its last sync. Readers have connections of their own,
and with a write-ahead log they neither wait for the writer nor hold it up.
"""

import asyncio
import sqlite3
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from harness.errors import UsageError
from harness.locks import locked
from harness.session.errors import StoreError
from harness.session.sqlite import schema

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]
_Job = tuple[Work[Any], Future[Any]]

_READERS = 4
_BUSY_SECONDS = 60
_SETTINGS = """
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA journal_size_limit = 16777216;
PRAGMA temp_store = MEMORY;
PRAGMA secure_delete = FAST;
PRAGMA cell_size_check = ON;
"""

_DAMAGED = "is damaged ({}). Restore it from a backup, or move its folder aside to start afresh."
_PROBLEMS = {
    sqlite3.SQLITE_FULL: "is on a full disk ({}). Nothing stored was harmed: free some space, then resume.",
    sqlite3.SQLITE_IOERR: "could not be read or written ({}). Check that its disk is not full or failing.",
    sqlite3.SQLITE_BUSY: "is held by another program ({}). Close that, then try again.",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}


class Database:
    """Touches the disk only when first used. Any thread or event loop may use it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writing = ThreadPoolExecutor(1, "farhand-store-write")
        self._reading = ThreadPoolExecutor(_READERS, "farhand-store-read")
        self._queue: deque[_Job] = deque()
        self._idle: deque[sqlite3.Connection] = deque()
        self._closed = False

    async def read(self, work: Work[T]) -> T:
        """Run work on one consistent snapshot."""
        self._check_open()
        results: list[T] = await asyncio.wrap_future(self._reading.submit(self._transact, "DEFERRED", [work]))
        return results[0]

    def write(self, work: Work[T]) -> Future[T]:
        """Commit work, in the order given. It may be rolled back and run again, so it must only run SQL."""
        self._check_open()
        future: Future[T] = Future()
        self._queue.append((work, future))
        self._writing.submit(self._drain)
        return future

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            closing = self._writing.submit(self._close)
            self._writing.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closing))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            # SQLite's message about a damaged schema quotes it, and then may not even decode.
            unreadable = sqlite3.SQLITE_CORRUPT if isinstance(error, UnicodeDecodeError) else 0
            code = getattr(error, "sqlite_errorcode", unreadable) & 0xFF
            problem = _PROBLEMS.get(
                code, "cannot be used ({}). Check its permissions, its disk and the file."
            )
            raise StoreError(f"The session store {self._path} {problem.format(error)}") from error

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("This session store has been closed.")

    def _drain(self) -> None:
        queued = [self._queue.popleft() for _ in range(len(self._queue))]
        if jobs := [job for job in queued if job[1].set_running_or_notify_cancel()]:
            self._commit(jobs)

    def _commit(self, jobs: Sequence[_Job]) -> None:
        try:
            results = self._transact("IMMEDIATE", [work for work, _ in jobs])
        except Exception as error:
            if len(jobs) == 1:
                jobs[0][1].set_exception(error)
                return
        else:
            for (_, future), result in zip(jobs, results, strict=True):
                future.set_result(result)
            return
        # One job's failure must not be another's.
        for job in jobs:
            self._commit([job])

    def _transact(self, mode: str, works: Sequence[Work[T]]) -> list[T]:
        with self.explaining_errors(), self._connection() as connection, connection:
            connection.execute(f"BEGIN {mode}")
            # A newer Farhand may have migrated the file since it was opened.
            schema.check_format(connection, self._path)
            return [work(connection) for work in works]

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """The one used last, if it is free: its cache of pages is still good."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = self._connect()
        try:
            yield connection
        finally:
            self._idle.append(connection)

    def _connect(self) -> sqlite3.Connection:
        with _private_and_locked(self._path.parent):
            connection = sqlite3.connect(
                self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            try:
                connection.executescript(_SETTINGS)
                schema.migrate(connection, self._path)
            except BaseException:
                connection.close()
                raise
        return connection

    def _close(self) -> None:
        self._reading.shutdown()
        while self._idle:
            self._idle.pop().close()


@contextmanager
def _private_and_locked(folder: Path) -> Iterator[None]:
    """SQLite does not wait for another process while it turns its log on, so openers take turns."""
    for level in (folder.parent, folder):
        level.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
    with locked(folder):
        yield
