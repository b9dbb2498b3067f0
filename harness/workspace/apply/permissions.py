"""Works out which applied files must stay private, since git does not carry permissions."""

import os

from harness.workspace.apply.folder import Access, Folder, entry_of_digest
from harness.workspace.apply.pending import PendingChanges
from harness.workspace.git import lines
from harness.workspace.store.objects import TreeChange, TreeEntry

PRIVATE = Access(0o600)
_READ_BY_OTHERS = 0o004
_EMPTY = b"e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
"""The id of every empty file, which says nothing of where one came from."""


def private_access(folder: Folder, path: bytes) -> Access | None:
    """The access of a file of the user's, if others may not read it."""
    access = Access.of(folder.locate(path))
    if not access or access.permissions & _READ_BY_OTHERS:
        return None
    return access._replace(permissions=access.permissions & 0o777)


def inherited_access(pending: PendingChanges, folder: Folder) -> dict[bytes, Access]:
    """For each file that the agent moved or copied from a private one of the user's, that one's access.

    It came from there if it has the same content, the same name as a deleted file, or git finds it alike.
    """
    changes, files = pending.changes, pending.files
    written = {new.blob for _, _, new in changes if new}
    # A file that is unchanged can only have been copied.
    sources = {path: TreeChange(path, entry, entry) for path, entry in files.items() if entry.blob in written}
    sources |= {change.path: change for change in changes}
    private = {p: access for p, old, _ in sources.values() if old and (access := private_access(folder, p))}
    deleted = {}
    for name, (digest, *numbers) in pending.deleted_private.items():
        if (path := os.fsencode(name)) not in files and path not in sources:
            deleted[path] = entry_of_digest(digest)
            sources[path], private[path] = TreeChange(path, deleted[path], None), Access(*numbers)
    if not private:
        return {}
    by_content = {old.blob: p for p in private if (old := sources[p].old) and old.blob != _EMPTY}
    by_name = {os.path.basename(path): path for path in private if not sources[path].new}
    alike = _copies(pending, deleted) if any(not change.old for change in changes) else {}
    found = {}
    for path, old, new in changes:
        if new and path not in private:
            named = None if old else by_name.get(os.path.basename(path))
            origins = (by_content.get(new.blob), alike.get(path), named)
            if origin := next((each for each in origins if each in private), None):
                found[path] = private[origin]
    return found


def _copies(pending: PendingChanges, deleted: dict[bytes, TreeEntry | None]) -> dict[bytes, bytes]:
    """The origin of each file that git takes for a renamed or copied one. Origins include the `deleted`."""
    repository, base = pending.repository, pending.base()
    # A relative of this workspace may have deleted a version that only it has stored.
    asked = lines(entry.blob for entry in deleted.values() if entry)
    known = repository.git("cat-file", "--batch-check", stdin=asked) if asked else b""
    if stored := {path: entry for path, entry in deleted.items() if entry and entry.blob + b" blob" in known}:
        base = repository.commit_entries(base, stored)
    copies = repository.git.renames("-C", "--no-rename-empty", base, pending.checkpoint)
    return {copy: origin for origin, copy in copies}
