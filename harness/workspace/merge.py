"""Works out what applying changes would do to a folder. Writes nothing there."""

import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness.workspace import rules
from harness.workspace.errors import ConflictError
from harness.workspace.repository import LINK, Blobs, Change, Entry, Repository, mode_of


class Version(NamedTuple):
    mode: int
    content: bytes


class Edit(NamedTuple):
    path: bytes
    version: Version | None
    """None deletes the file."""
    is_new: bool


class _ClashError(Exception):
    """Says why one file cannot be merged."""


def merge(repository: Repository, changes: list[Change], root: bytes) -> Iterator[Edit]:
    """Yields each edit, and after the last raises ConflictError if any file had a conflict."""
    deleted = {change.path for change in changes if change.new is None}
    namesakes = {rules.folded(path): path for path in deleted}
    conflicts = {}
    with repository.reading() as blobs:
        for path, old, new in changes:
            try:
                ours = _read(root, path, deleted, writing=new is not None)
                if ours and not old and _is_same_file(root, path, namesakes.get(rules.folded(path))):
                    ours = None  # Renamed in case alone, on a file system that ignores case.
                merged = _merge(repository, _load(blobs, old), ours, _load(blobs, new))
            except _ClashError as clash:
                conflicts[os.fsdecode(path)] = str(clash)
            else:
                if merged != ours:
                    yield Edit(path, merged, is_new=ours is None)
    if conflicts:
        raise ConflictError(conflicts)


def _load(blobs: Blobs, entry: Entry | None) -> Version | None:
    return Version(entry.mode, blobs.read(entry.blob)) if entry else None


def _read(root: bytes, path: bytes, deleted: set[bytes], *, writing: bool) -> Version | None:
    """The user's side. What is in the way but is itself to be deleted counts as absent."""
    if not rules.is_storable(path):
        raise _ClashError("it is under .git or outside the folder")
    try:
        for parent in rules.parents(path):
            if not stat.S_ISDIR(os.lstat(root + b"/" + parent).st_mode):
                if parent in deleted or not writing:
                    return None
                raise _ClashError(f"{os.fsdecode(parent)!r} is a link or a file in your folder")
        location = root + b"/" + path
        mode = os.lstat(location).st_mode
    except FileNotFoundError:
        return None
    if stat.S_ISLNK(mode):
        return Version(LINK, os.readlink(location))
    if stat.S_ISREG(mode):
        with open(location, "rb") as file:
            return Version(mode_of(mode), file.read())
    if stat.S_ISDIR(mode) and (not writing or all(inner in deleted for inner in files_under(root, path))):
        return None
    raise _ClashError("you have a folder or a special file of that name")


def _is_same_file(root: bytes, path: bytes, other: bytes | None) -> bool:
    if other is None or not os.path.lexists(root + b"/" + other):
        return False
    return os.path.samestat(os.lstat(root + b"/" + path), os.lstat(root + b"/" + other))


def files_under(root: bytes, folder: bytes) -> Iterator[bytes]:
    for entry in list(os.scandir(root + b"/" + folder)):
        if entry.is_dir(follow_symlinks=False):
            yield from files_under(root, folder + b"/" + entry.name)
        else:
            yield folder + b"/" + entry.name


def _merge(
    repository: Repository, base: Version | None, ours: Version | None, theirs: Version | None
) -> Version | None:
    if ours in (base, theirs):
        return theirs
    if base is None:
        raise _ClashError("the agent made it, but you have one that was not copied in")
    if ours is None:
        raise _ClashError("the agent changed it, and you deleted it")
    if theirs is None:
        raise _ClashError("the agent deleted it, and you changed it")
    if LINK in (base.mode, ours.mode, theirs.mode):
        raise _ClashError("both of you changed it, and it is or was a link")
    mode = theirs.mode if ours.mode == base.mode else ours.mode
    return Version(mode, _merge_content(repository, base.content, ours.content, theirs.content))


def _merge_content(repository: Repository, base: bytes, ours: bytes, theirs: bytes) -> bytes:
    if ours in (base, theirs):
        return theirs
    if theirs == base:
        return ours
    with tempfile.TemporaryDirectory() as scratch:
        sides = {f"{scratch}/ours": ours, f"{scratch}/base": base, f"{scratch}/theirs": theirs}
        for name, content in sides.items():
            Path(name).write_bytes(content)
        status, merged, complaint = repository.git.attempt("merge-file", "--stdout", *sides)
    if status == 0:
        return merged
    if b"binary" in complaint:
        raise _ClashError("both of you changed this binary file")
    if 0 < status < 128:
        raise _ClashError("both of you changed the same lines")
    raise repository.git.failure("merge-file", complaint)
