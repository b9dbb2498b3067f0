"""The SQLite store's tables, and the migrations from each format to the next."""

import sqlite3
from pathlib import Path

from harness.session.errors import StoreError, UnknownFormatError

APPLICATION_ID = int.from_bytes(b"FarH")

_FORMAT_1 = """
-- A key is never used twice: items and lock files outlive their session under it.
CREATE TABLE sessions (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    folder BLOB NOT NULL,
    parent TEXT,
    created REAL NOT NULL,
    length INTEGER NOT NULL,
    title TEXT NOT NULL,
    model TEXT NOT NULL,
    status TEXT NOT NULL,
    turns INTEGER NOT NULL,
    cost REAL,
    updated REAL NOT NULL
);
-- A position counts from the start of the history, so a fork's own items do not start at 0.
CREATE TABLE items (
    session INTEGER NOT NULL,
    position INTEGER NOT NULL,
    version INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (session, position)
);
-- A fork's history opens with each source's items before `stop`. Every ancestor has a row of its own.
CREATE TABLE shares (
    session INTEGER NOT NULL,
    source INTEGER NOT NULL,
    stop INTEGER NOT NULL,
    PRIMARY KEY (session, source)
) WITHOUT ROWID;
CREATE INDEX shares_by_source ON shares (source, stop);
CREATE TABLE mail (
    session INTEGER NOT NULL,
    position INTEGER NOT NULL,
    id TEXT NOT NULL,
    version INTEGER NOT NULL,
    checksum INTEGER NOT NULL,
    body BLOB NOT NULL,
    PRIMARY KEY (session, position),
    UNIQUE (session, id)
);
CREATE TRIGGER items_are_never_rewritten BEFORE UPDATE ON items
BEGIN SELECT RAISE(ABORT, 'history is append-only'); END;
"""

MIGRATIONS = [_FORMAT_1]
"""Entry N takes a file from format N to N + 1. To change the layout, add an entry; never edit one."""


def check_format(connection: sqlite3.Connection, path: Path) -> int:
    """The file's format. Raises UnknownFormatError for one that is too new."""
    found: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if found > len(MIGRATIONS):
        raise UnknownFormatError(
            f"The session store {path} has format {found}, and this Farhand reads up to {len(MIGRATIONS)}."
            " Upgrade Farhand, or set FARHAND_HOME to another folder."
        )
    return found


def is_current(connection: sqlite3.Connection) -> bool:
    """Whether the file is a session store that needs no migration."""
    found = [
        connection.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
    ]
    return found == [APPLICATION_ID, len(MIGRATIONS)]


def migrate(connection: sqlite3.Connection, path: Path) -> None:
    """Bring a new or older file up to date, in one transaction. No other process may be doing the same."""
    application = connection.execute("PRAGMA application_id").fetchone()[0]
    if application != APPLICATION_ID and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        raise StoreError(f"{path} is another program's database. Move it, or set FARHAND_HOME.")
    found = check_format(connection, path)
    if found == len(MIGRATIONS):
        return
    if found == 0:
        # SQLite gives the log the mode of the file, and takes the vacuum setting only before the first write.
        path.chmod(0o600)
        connection.executescript("PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL")
    with connection:
        connection.executescript(
            f"BEGIN IMMEDIATE; {';'.join(MIGRATIONS[found:])};"
            f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {len(MIGRATIONS)};"
        )
