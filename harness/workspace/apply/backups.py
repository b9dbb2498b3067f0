"""Backs up the user's files that an apply or an undo replaces or removes, and expires old backups.

A backup is a private folder in the state folder, apart from any session's. `before/` has the user's files
under their own paths, `after/` what was written over them, and `backup.json` the rest. That file comes
last, so a backup without it belongs to an apply that changed nothing.
"""

import json
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple, Self

from harness.home import session_folder, state_folder
from harness.workspace.apply.folder import Access, read_version, write_version
from harness.workspace.apply.receipts import Receipt, sweep_families
from harness.workspace.errors import WorkspaceError
from harness.workspace.store.compaction import fsync_path
from harness.workspace.store.layout import read_file, replace_file
from harness.workspace.store.objects import Version

Side = Literal["before", "after"]

KEPT_DAYS = 30
_FORMAT = 1
_RECORD = "backup.json"
_FINAL_RECORD = "done.json"
_RECEIPT = "receipt.json"


class SavedFile(NamedTuple):
    """One path that was changed. A digest is None where there was no file."""

    path: str
    before: str | None
    after: str | None
    access_before: Access | None
    access_after: Access | None


@dataclass
class Backup:
    """The record of one apply or undo, and the files that it replaced."""

    root: str
    """The folder that was changed."""
    workspace: str | None
    """The folder of the workspace that was applied. None for what an undo replaced."""
    id: str = field(default_factory=lambda: f"{time.time_ns():020}-{secrets.token_hex(4)}")
    state: Literal["started", "interrupted", "done", "undone"] = "started"
    continues: str | None = None
    """The apply that was cut short, and that this one finished."""
    files: list[SavedFile] = field(default_factory=list)
    folders: dict[str, int] = field(default_factory=dict)
    """The permissions of the folders that were on the way to those files, or in their place."""
    receipt: Receipt | None = None

    @classmethod
    def load(cls, name: str) -> Self | None:
        """None if it was never completed, or has been swept."""
        if not (_backups() / name).is_dir() or not (text := read_file(_backups() / name / _RECORD)):
            return None
        stored = json.loads(text)
        if stored.pop("format") != _FORMAT:
            raise WorkspaceError(f"The backup in {_backups() / name} needs a newer Farhand. Upgrade it.")
        files = [SavedFile(*each[:3], *(a and Access(*a) for a in each[3:])) for each in stored["files"]]
        return cls(**stored | {"files": files, "receipt": stored["receipt"] and Receipt(**stored["receipt"])})

    @cached_property
    def folder(self) -> Path:
        """Where the backup is kept."""
        return _backups() / self.id

    @property
    def session(self) -> str | None:
        """The id of the session that was applied, if the workspace was a session's."""
        owner = Path(self.workspace or "").parent
        is_session = owner.resolve() == session_folder(owner.name).resolve()
        return owner.name.rpartition("-")[0] if is_session else None

    def location(self, path: str, side: Side = "before") -> bytes:
        """Where the backup has one version of a file."""
        return os.fsencode(f"{self.folder}/{side}/{path}")

    def keep(self, path: str, original: bytes, before: Version, after: Version | None) -> None:
        """Saves the user's file, which is at `original` and was read as `before`.

        What replaces it is saved too, as the base from which undo merges later edits.
        """
        if not _link(original, location := self._prepare(path, "before")):
            write_version(location, before)
        if after:
            write_version(self._prepare(path, "after"), after)

    def keep_displaced(self, path: str, displaced: bytes) -> None:
        """Makes sure that the saved file is the one that came out of the user's folder."""
        saved, draft = self.location(path), os.fsencode(f"{self.folder}/draft")
        if os.path.samestat(os.lstat(displaced), os.lstat(saved)):
            return
        with suppress(FileNotFoundError):
            os.unlink(draft)
        if not _link(displaced, draft):
            if not (version := read_version(displaced)) or version == read_version(saved):
                return
            write_version(draft, version)
        fsync_path(draft)
        os.replace(draft, saved)

    def seal(self) -> None:
        """Makes the user's files durable, and then the record.

        It also drafts what `deliver_receipt` and `finish` will put in place, so that those need no room.
        """
        self.folder.mkdir(mode=0o700, exist_ok=True)
        replace_file(self.folder / _FINAL_RECORD, self._encode("done"), durable=True)
        if self.receipt:
            replace_file(self.folder / _RECEIPT, self.receipt.encode(), durable=True)
        tree = os.walk(self.folder / "before")
        saved = [f"{top}/{name}" for top, _, names in tree for name in (*names, ".")]
        # A hard link has no content of its own to flush.
        unlinked = (each for each in saved if each.endswith("/.") or os.lstat(each).st_nlink == 1)
        # Flushes that wait together share one write of the file system's journal.
        with ThreadPoolExecutor(16) as threads:
            list(threads.map(fsync_path, unlinked))
        self.save()
        for folder in (self.folder, *self.folder.parents[:2]):
            fsync_path(folder)

    def deliver_receipt(self) -> None:
        """Counts the work of a sealed backup as applied."""
        if self.receipt:
            os.replace(self.folder / _RECEIPT, self.receipt.location)

    def finish(self) -> None:
        """Records that every file of a sealed backup has been changed."""
        os.replace(self.folder / _FINAL_RECORD, self.folder / _RECORD)
        self.state = "done"

    def save(self) -> None:
        """Writes the record durably."""
        replace_file(self.folder / _RECORD, self._encode(self.state), durable=True)

    def _encode(self, state: str) -> bytes:
        record = {each.name: getattr(self, each.name) for each in fields(self)}
        return json.dumps({"format": _FORMAT, **record, "state": state}, default=vars).encode()

    def _prepare(self, path: str, side: Side) -> bytes:
        if not os.path.isdir(parent := os.path.dirname(location := self.location(path, side))):
            self.folder.mkdir(mode=0o700, exist_ok=True)
            os.makedirs(parent)
        return location


def undoable() -> Iterator[Backup]:
    """The applies that can still be undone, latest first."""
    for name in sorted(os.listdir(_backups()), reverse=True):
        found = None if _is_expired(name) else Backup.load(name)
        if found and found.workspace and found.state != "undone":
            yield found


def discard(name: str) -> None:
    """Deletes a backup. Its record goes first, so that a half-deleted backup is never used."""
    with suppress(OSError):
        (_backups() / name / _RECORD).unlink()
    shutil.rmtree(_backups() / name, ignore_errors=True)


def sweep() -> None:
    """Removes backups older than `KEPT_DAYS`, and unneeded receipts (the records of what was applied)."""
    for name in filter(_is_expired, os.listdir(_backups())):
        discard(name)
    sweep_families(_oldest_kept())


def _is_expired(name: str) -> bool:
    made = name.partition("-")[0]
    return made.isdecimal() and int(made) / 1e9 < _oldest_kept()


def _oldest_kept() -> float:
    return time.time() - KEPT_DAYS * 24 * 3600


def _backups() -> Path:
    folder = state_folder() / "backups"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def _link(source: bytes, destination: bytes) -> bool:
    """Hard-links a file if it can, so that a program that has it open goes on writing to the backup.

    A file that has other names is not linked, since it could later be changed through them.
    """
    with suppress(OSError):  # As when the state folder is on another file system.
        if os.lstat(source).st_nlink == 1:
            os.link(source, destination, follow_symlinks=False)
            return True
    return False
