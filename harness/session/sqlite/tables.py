"""Every SQL query of the session store. Each function runs inside a transaction, and does nothing else."""

import math
import os
from collections.abc import Container, Sequence
from itertools import accumulate
from sqlite3 import Connection, Cursor
from typing import NamedTuple

from harness.session import errors
from harness.session.store import Branch
from harness.session.summary import SessionInfo, Summary
from harness.text import valid_unicode

_SUMMARY = "title, model, status, turns, cost, updated"


class Record(NamedTuple):
    """An item or an input, as stored."""

    version: int
    checksum: int
    body: bytes

    def at(self, key: int, position: int) -> "Record":
        """Mix a place into the checksum, or out again: a damaged index can lead to another row, intact."""
        checksum = self.checksum ^ (key << 32 | position) if isinstance(self.checksum, int) else -1
        return Record(self.version, checksum, self.body)


class SessionRow(NamedTuple):
    """A session's key, and the length of its history."""

    key: int
    length: int


def find(db: Connection, session_id: str) -> SessionRow:
    """Look a session up, or raise `SessionNotFoundError`."""
    # The id is compared again in the row itself, in case the index is damaged.
    query = """SELECT key, length FROM sessions
               WHERE key = (SELECT key FROM sessions WHERE id = :id) AND +id = :id"""
    row = db.execute(query, {"id": valid_unicode(session_id)}).fetchone()
    if row is None:
        raise errors.not_found(session_id)
    return SessionRow(*row)


def create(
    db: Connection, session_id: str, folder: str, created: float, summary: Summary, branch: Branch | None
) -> None:
    """Add a session with no items of its own, or raise `SessionExistsError`."""
    parent, length = (branch.parent, branch.length) if branch else (None, 0)
    if db.execute("SELECT 1 FROM sessions WHERE id = ?", (session_id,)).fetchone():
        raise errors.exists(session_id)
    shares = _shares_for(db, branch) if branch else []
    key = db.execute(
        f"INSERT INTO sessions (id, folder, parent, created, length, {_SUMMARY})"
        " VALUES (?,?,?,?,?,?,?,?,?,?,?)",
        (session_id, os.fsencode(folder), parent, created, length, *_columns(summary)),
    ).lastrowid
    db.executemany("INSERT INTO shares VALUES (?,?,?)", [(key, *share) for share in shares])


def append(db: Connection, session_id: str, records: Sequence[Record], summary: Summary) -> None:
    """Add items to a session's history, and replace its summary."""
    key, length = find(db, session_id)
    rows = [(key, position, *record.at(key, position)) for position, record in enumerate(records, length)]
    db.executemany("INSERT INTO items VALUES (?,?,?,?,?)", rows)
    db.execute(
        f"UPDATE sessions SET (length, {_SUMMARY}) = (?,?,?,?,?,?,?) WHERE key = ?",
        (length + len(rows), *_columns(summary), key),
    )


def history(db: Connection, session_id: str) -> list[Record]:
    """All of a session's items, with those that it shares."""
    row = find(db, session_id)
    query = "SELECT version, checksum, body FROM items WHERE session = ? AND position < ? ORDER BY position"
    records: list[Record] = []
    for source, stop in _spans(db, row):
        records += _records(db.execute(query, (source, stop)), source, len(records))
    if len(records) != row.length:
        raise errors.StoreError(
            f"The session {session_id!r} is damaged: {len(records)} of its {row.length} items are there."
            " Restore it from a backup."
        )
    return records


def post(db: Connection, session_id: str, input_id: str, record: Record) -> int:
    """Add an input to the mailbox, unless its id is there. Returns the session's key."""
    key = find(db, session_id).key
    (position,) = db.execute(
        "SELECT coalesce(max(position) + 1, 0) FROM mail WHERE session = ?", (key,)
    ).fetchone()
    db.execute(
        "INSERT OR IGNORE INTO mail VALUES (?,?,?,?,?,?)",
        (key, position, input_id, *record.at(key, position)),
    )
    return key


def mail(db: Connection, key: int, start: int) -> list[Record]:
    """The inputs in a mailbox, from position `start` on."""
    query = "SELECT version, checksum, body FROM mail WHERE session = ? AND position >= ? ORDER BY position"
    return _records(db.execute(query, (key, start)), key, start)


def infos(db: Connection, live: Container[int], session_id: str | None = None) -> list[SessionInfo]:
    """The entry of one session, or of all."""
    query = f"SELECT key, id, ifnull(CAST(folder AS BLOB), ''), parent, created, {_SUMMARY} FROM sessions"
    if session_id is None:
        rows = db.execute(f"{query} ORDER BY updated DESC, key DESC")
    else:
        rows = db.execute(f"{query} WHERE key = ?", (find(db, session_id).key,))
    return [
        SessionInfo(name, os.fsdecode(folder), parent, created, key in live, Summary(*summary))
        for key, name, folder, parent, created, *summary in rows
    ]


def remove(db: Connection, session_id: str, limit: float = math.inf) -> None:
    """Delete a session, and then do as `drop_items`."""
    key = find(db, session_id).key
    db.execute("DELETE FROM sessions WHERE key = ?", (key,))
    db.execute("DELETE FROM shares WHERE session = ?", (key,))
    db.execute("DELETE FROM mail WHERE session = ?", (key,))
    drop_items(db, limit)


def drop_items(db: Connection, limit: float) -> bool:
    """Delete removed sessions' items that no fork shares, and say whether there were any.

    It takes the smallest first, and stops at `limit` bytes, or after one item if that is larger.
    """
    # The recursion hops from one session's items to the next, where DISTINCT would read them all.
    query = """WITH RECURSIVE owners(owner) AS (
                   SELECT min(session) FROM items
                   UNION SELECT (SELECT min(session) FROM items WHERE session > owner) FROM owners
               )
               SELECT items.rowid, length(body) AS size FROM owners CROSS JOIN items ON session = owner
               WHERE NOT EXISTS (SELECT 1 FROM sessions WHERE key = owner)
               AND position >= (SELECT coalesce(max(stop), 0) FROM shares WHERE source = owner)
               ORDER BY size"""
    rows = db.execute(query).fetchall()
    totals = accumulate(size for _, size in rows)
    chosen = [row for row, total in zip(rows, totals, strict=True) if total <= limit] or rows[:1]
    db.executemany("DELETE FROM items WHERE rowid = ?", sorted((rowid,) for rowid, _ in chosen))
    return bool(chosen)


def _records(rows: Cursor, key: int, start: int) -> list[Record]:
    return [Record(*row).at(key, position) for position, row in enumerate(rows, start)]


def _spans(db: Connection, row: SessionRow) -> list[tuple[int, int]]:
    """Whose items make up a history, and up to which position. An ancestor's key is the smaller."""
    shares = db.execute("SELECT source, stop FROM shares WHERE session = ? ORDER BY source", (row.key,))
    return [*shares, (row.key, row.length)]


def _shares_for(db: Connection, branch: Branch) -> list[tuple[int, int]]:
    parent = find(db, branch.parent)
    if not 0 <= branch.length <= parent.length:
        raise errors.bad_branch(branch.parent, branch.length, parent.length)
    return [(source, min(stop, branch.length)) for source, stop in _spans(db, parent)]


def _columns(summary: Summary) -> tuple[str | float | None, ...]:
    title, model = valid_unicode(summary.title), valid_unicode(summary.model)
    return title, model, summary.status, summary.turns, summary.cost, summary.updated
