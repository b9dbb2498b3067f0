"""Merges a checkpoint's unapplied changes into a folder."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence

from harness.workspace.apply import selection
from harness.workspace.apply.backups import Backup, SavedFile, undoable
from harness.workspace.apply.folder import ClashError, Folder, Version, digest, digest_of_entry
from harness.workspace.apply.merge import TextClashError, load_version, merge
from harness.workspace.apply.pending import PendingChanges
from harness.workspace.apply.permissions import PRIVATE, inherited_access, private_access
from harness.workspace.apply.receipts import ForkFamily, Receipt
from harness.workspace.apply.transaction import Edit, Transaction
from harness.workspace.commits.reconcile import unappliable_files
from harness.workspace.errors import ConflictError
from harness.workspace.git import Git, records
from harness.workspace.store.layout import Layout
from harness.workspace.store.repository import LINK, TreeChange, TreeEntry


class Applied(list[str]):
    """The paths that an apply changed, in order."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        super().__init__(paths)
        self.marked: list[str] = []
        """Those that now hold conflict markers."""
        self.conflicts: dict[str, str] = {}
        """The reason for each conflict that markers cannot show. These files are still unapplied."""
        self.uncommitted: list[str] = []
        """Those whose earlier content is not in the user's last commit, so that only `undo` has it."""


class Applier:
    """One apply. The caller holds the folder's lock."""

    def __init__(self, layout: Layout, pending: PendingChanges, folder: Folder) -> None:
        self._layout = layout
        self._repository = layout.repository
        self._pending = pending
        self._folder = folder
        self._root = os.fsdecode(folder.root)
        self._details = self._repository.details(pending.checkpoint)
        self._result = Applied()

    def run(
        self, only: Sequence[str | os.PathLike[str]], with_ignored: Sequence[str], *, markers: bool
    ) -> Applied:
        """The arguments are those of `Workspace.apply`."""
        changes, result = self._pending.changes, self._result
        if extras := selection.stored_extras(self._repository, self._details, with_ignored):
            changes = selection.with_extras(changes, extras, self._pending.files)
        if only:
            changes = selection.only_under(changes, self._root, only)
        if not changes:
            return result
        backup = Backup(self._root, str(self._layout.folder), continues=self._unfinished())
        with Transaction(self._folder, backup) as transaction:
            for edit in self._edits(changes, markers):
                transaction.stage(edit)
            if result.conflicts and not markers:
                raise ConflictError(result.conflicts)
            if self._pending.is_tracked:
                merged = {path for path, _, _ in changes if os.fsdecode(path) not in result.conflicts}
                backup.receipt = self._receipt(backup.id, merged, extras)
            result.uncommitted = _uncommitted(self._root, backup.files)
            transaction.commit()
        result += sorted(file.path for file in backup.files)
        return result

    def _edits(self, changes: Sequence[TreeChange], markers: bool) -> Iterator[Edit]:
        """Yields deletions first, and notes each conflict in the result."""
        inherited = inherited_access(self._repository, self._pending, self._folder)
        private, earlier = set(self._details.private), self._pending.extras
        unfit = unappliable_files(self._layout, self._pending.checkpoint)
        changes = sorted(changes, key=lambda change: change.new is not None)
        with self._repository.reading() as blobs, self._repository.reading() as incoming:
            contents = incoming.read_all([new.blob for _, _, new in changes if new])
            for path, old, new in changes:
                name, ours = os.fsdecode(path), None
                theirs = Version(new.mode, next(contents)) if new else None
                try:
                    if name in unfit:
                        raise ClashError(unfit[name])
                    ours = self._folder.read(path, writing=new is not None)
                    is_untouched = ours and digest(ours) in (digest_of_entry(old), earlier.get(name))
                    merged = theirs if is_untouched else merge(load_version(blobs, old), ours, theirs)
                except ClashError as clash:
                    if not markers or not isinstance(clash, TextClashError):
                        self._result.conflicts[name] = str(clash)
                        continue
                    merged = clash.marked
                    self._result.marked.append(name)
                if merged != ours:
                    is_new = ours is None or ours.mode == LINK
                    access = inherited.get(path) or (PRIVATE if is_new and name in private else None)
                    yield Edit(path, ours, merged, access)

    def _unfinished(self) -> str | None:
        """The last apply to this folder, if it was this workspace's and was cut short."""
        last = next((each for each in undoable() if each.root == self._root), None)
        return (
            last.id if last and last.state != "done" and last.workspace == str(self._layout.folder) else None
        )

    def _receipt(self, name: str, merged: set[bytes], extras: dict[bytes, TreeEntry]) -> Receipt:
        def digests(entries: Mapping[bytes, TreeEntry | None]) -> dict[str, str | None]:
            return {os.fsdecode(path): digest_of_entry(entries[path]) for path in entries.keys() & merged}

        (family := ForkFamily(self._layout)).register()
        files = digests({path: new for path, _, new in self._pending.changes})
        private = {
            os.fsdecode(path): (gone, *access)
            for path, old, new in self._pending.changes
            if not new and path in merged and (gone := digest_of_entry(old))
            if (access := private_access(self._folder, path))
        }
        return Receipt(name, family.name, self._root, self._pending.history, files, digests(extras), private)


def _uncommitted(root: str, files: Sequence[SavedFile]) -> list[str]:
    """The files whose earlier version is not at the head of the user's repository, if they have one."""
    if not (replaced := [file for file in files if file.before]):
        return []
    listing = records(Git.of_user(root).attempt("ls-tree", "-r", "-z", "HEAD")[1])
    committed = {os.fsdecode(line.replace(b" blob ", b" ", 1)) for line in listing}
    return sorted(file.path for file in replaced if f"{file.before}\t{file.path}" not in committed)
