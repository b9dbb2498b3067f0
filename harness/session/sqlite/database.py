"""Runs transactions off the event loop.

A durable commit costs one sync of the disk, however much it holds. So one thread does all the writing,
and commits together whatever queued up during its last sync. Readers have connections of their own,
and with a write-ahead log they neither wait for the writer nor hold it up.

SQLite admits one writer for all processes. Work waits for its turn however long that takes, and until it
has its turn it can be cancelled.
"""

import asyncio
import errno
import shutil
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from harness.errors import UsageError, advice
from harness.locks import Wait, locked
from harness.session.errors import StoreError, StoreFullError
from harness.session.sqlite import reserve, schema

T = TypeVar("T")
Work = Callable[[sqlite3.Connection], T]

_READERS = 4
_BUSY_SECONDS = 0.1
"""How long SQLite itself waits for a lock, during which nothing can interrupt it."""
_SETTINGS = """
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
PRAGMA journal_size_limit = 16777216;
PRAGMA temp_store = MEMORY;
PRAGMA secure_delete = FAST;
PRAGMA cell_size_check = ON;
"""

_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
_NO_ROOM_FOR_INDEX = (sqlite3.SQLITE_IOERR_SHMOPEN, sqlite3.SQLITE_IOERR_SHMSIZE)
_DAMAGED = "is damaged ({}). Restore it from a backup, or move its folder aside to start afresh."
_PROBLEMS = {
    sqlite3.SQLITE_IOERR: "could not be read or written ({}). Check that its disk is not full or failing.",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
}


class _BusyError(StoreError):
    """Another connection holds a lock. Nothing was done, so the transaction can be tried again."""


@dataclass(frozen=True)
class _Job:
    """A write. Its future stays cancellable until the transaction has begun."""

    work: Work[Any]
    wait: Wait
    future: Future[Any] = field(default_factory=Future)

    def run(self, connection: sqlite3.Connection) -> Any:
        return self.work(connection) if self._claim() else None

    def fail(self, error: Exception) -> None:
        if self._claim():
            self.future.set_exception(error)

    def _claim(self) -> bool:
        future = self.future
        return future.running() or (not future.done() and future.set_running_or_notify_cancel())


class Database:
    """Runs transactions on one SQLite file, which it opens when first used. Any thread or loop may use it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._writing = ThreadPoolExecutor(1, "farhand-store-write")
        self._reading = ThreadPoolExecutor(_READERS, "farhand-store-read")
        self._queue: deque[_Job] = deque()
        self._idle: deque[sqlite3.Connection] = deque()
        self._closed = False

    async def read(self, work: Work[T]) -> T:
        """Run work on one consistent snapshot. It never waits for a commit."""
        wait = self._new_wait()
        while True:
            self._check_open()
            with suppress(_BusyError):
                reading = self._reading.submit(self._transact, "DEFERRED", [work])
                results: list[T] = await asyncio.wrap_future(reading)
                return results[0]
            await asyncio.sleep(_next_pause(wait))

    def write(self, work: Work[T]) -> Future[T]:
        """Commit work, in the order given. It may be rolled back and run again, so it must only run SQL."""
        self._check_open()
        job = _Job(work, self._new_wait())
        self._queue.append(job)
        self._writing.submit(self._drain)
        return job.future

    async def make_room(self) -> int:
        """Release the reserve and empty the write-ahead log. Returns the disk's free bytes."""

        def release() -> int:
            reserve.release(self._path)
            with suppress(StoreError), self.explaining_errors(), self._connection() as connection:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            return shutil.disk_usage(self._path.parent).free

        self._check_open()
        return await asyncio.wrap_future(self._writing.submit(release))

    async def aclose(self) -> None:
        """Finish the writes that are queued, and close all connections."""
        if not self._closed:
            self._closed = True
            closed = self._writing.submit(self._close)
            self._writing.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(closed))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn an error of SQLite or the system into a `StoreError` that says what to do."""
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> StoreError:
        # SQLite's message about a damaged schema quotes it, and then may not even decode.
        unreadable = sqlite3.SQLITE_CORRUPT if isinstance(error, UnicodeDecodeError) else 0
        code = getattr(error, "sqlite_errorcode", unreadable) & 0xFF
        if code in _BUSY or isinstance(error, BlockingIOError):
            return _BusyError(str(error))
        if (
            code == sqlite3.SQLITE_FULL
            or getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            or (
                code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN) and reserve.is_full(self._path.parent)
            )
        ):
            remove = advice("remove", "Sessions.remove")
            return StoreFullError(
                f"The session store {self._path} is on a full disk. Nothing stored was harmed. "
                f"Free some space, for example with {remove}, and then resume or try again."
            )
        problem = _PROBLEMS.get(code, "cannot be used ({}). Check its permissions, its disk and the file.")
        return StoreError(f"The session store {self._path} {problem.format(error)}")

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("This session store has been closed.")

    def _new_wait(self) -> Wait:
        return Wait(f"the session store {self._path}", f"{self._path}-shm", self._path, self._path.parent)

    def _drain(self) -> None:
        jobs: list[_Job] = []
        while True:
            jobs += [self._queue.popleft() for _ in range(len(self._queue))]
            if not (jobs := [job for job in jobs if not job.future.done()]):
                return
            try:
                self._commit(jobs)
            except _BusyError:
                _pause(jobs)
            else:
                reserve.top_up(self._path)

    def _commit(self, jobs: Sequence[_Job]) -> None:
        try:
            results = self._transact("IMMEDIATE", [job.run for job in jobs])
        except _BusyError:
            raise
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].fail(error)
                return
        else:
            for job, result in zip(jobs, results, strict=True):
                if job.future.running():
                    job.future.set_result(result)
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
        connection = None
        try:
            connection = self._idle.pop()
        except IndexError:
            try:
                connection = self._connect()
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode not in _NO_ROOM_FOR_INDEX:
                    raise
        if connection is None:
            # A connection that has the file to itself keeps the log's index in memory, and not on the disk.
            with closing(self._connect("PRAGMA locking_mode = EXCLUSIVE;")) as connection:
                yield connection
            return
        try:
            yield connection
        finally:
            self._idle.append(connection)

    def _connect(self, first: str = "") -> sqlite3.Connection:
        _make_private(self._path.parent)
        connection = sqlite3.connect(
            self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            connection.executescript(first + _SETTINGS)
            if not schema.is_current(connection):
                with locked(self._path.parent, wait=False):
                    schema.migrate(connection, self._path)
        except BaseException:
            connection.close()
            raise
        return connection

    def _close(self) -> None:
        self._reading.shutdown()
        while self._idle:
            self._idle.pop().close()


def _pause(jobs: Sequence[_Job]) -> None:
    """Sleep until the next attempt. Jobs whose callers were interrupted fail instead."""
    pauses = []
    for job in jobs:
        try:
            pauses.append(_next_pause(job.wait))
        except StoreError as error:
            job.fail(error)
    time.sleep(min(pauses, default=0))


def _next_pause(wait: Wait) -> float:
    try:
        return wait.next_pause()
    except InterruptedError as error:
        raise StoreError(f"{error} What was stored before is safe.") from None


def _make_private(folder: Path) -> None:
    for level in (folder.parent, folder):
        level.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_mode & 0o077:
        folder.chmod(0o700)
