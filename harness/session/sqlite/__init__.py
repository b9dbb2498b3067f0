"""The default session store: one SQLite file, shared by all of a user's processes."""

from harness.session.sqlite.store import SqliteStore

__all__ = ["SqliteStore"]
