"""Finds the files that must not be applied with the usual permissions, which git does not carry."""

import os

from harness.workspace.apply.backups import Access
from harness.workspace.apply.folder import Folder
from harness.workspace.apply.pending import Pending
from harness.workspace.apply.transaction import access_of
from harness.workspace.git import records
from harness.workspace.repository import Repository

PRIVATE = Access(0o600)
_READ_BY_OTHERS = 0o004
_EMPTY = b"e69de29bb2d1d6434b8b29ae775ad8c2e48c5391"
"""The id of every empty file, which says nothing of where one came from."""


def inherited_access(repository: Repository, pending: Pending, folder: Folder) -> dict[bytes, Access]:
    """For each file that the agent moved or copied from a private one of the user's, that one's access.

    It came from there if it has the same content, the same name as a deleted file, or git finds it alike.
    """
    private = {}
    for path, old, _ in pending.changes:
        if old and (access := access_of(folder.locate(path))) and not access.permissions & _READ_BY_OTHERS:
            private[path] = access._replace(permissions=access.permissions & 0o777)
    if not private:
        return {}
    sources = [change for change in pending.changes if change.path in private]
    by_content = {old.blob: path for path, old, _ in sources if old and old.blob != _EMPTY}
    by_name = {os.path.basename(path): path for path, _, new in sources if not new}
    alike = _copies(repository, pending) if any(not change.old for change in pending.changes) else {}
    found = {}
    for path, old, new in pending.changes:
        if new and path not in private:
            named = None if old else by_name.get(os.path.basename(path))
            origins = (by_content.get(new.blob), alike.get(path), named)
            if origin := next((each for each in origins if each in private), None):
                found[path] = private[origin]
    return found


def _copies(repository: Repository, pending: Pending) -> dict[bytes, bytes]:
    """The origin of each file that git takes for a renamed or copied one."""
    options = ("-r", "-z", "-C", "--no-rename-empty", "--name-status", "--diff-filter=CR")
    fields = records(repository.git("diff-tree", *options, pending.base(), pending.checkpoint))
    return dict(zip(fields[2::3], fields[1::3], strict=True))
