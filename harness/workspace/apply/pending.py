"""Works out what a checkpoint holds that the user does not have yet. `diff` and `apply` both ask here.

Each path has its own merge base: the newest checkpoint on the way to this one that some apply of that
path, by this workspace or a relative, also descended from.
"""

import os
from functools import cache, cached_property
from itertools import takewhile

from harness.workspace.apply.folder import entry_of_digest
from harness.workspace.apply.receipts import Receipt, family_of, receipts_of
from harness.workspace.store.details import Details
from harness.workspace.store.layout import Layout, read_file
from harness.workspace.store.objects import TreeChange, TreeEntry


class PendingChanges:
    """The unapplied changes of one checkpoint. It writes nothing unless `base` must."""

    def __init__(self, layout: Layout, baseline: str, checkpoint: str, root: str | None = None) -> None:
        """`root` is the folder to apply to, by default the source."""
        spec = layout.manifest.spec
        self.checkpoint = checkpoint
        self.is_tracked = root is None or spec.source in (root, None)
        """Whether applies to that folder leave receipts. A second copy of the source always gets all."""
        self.floor = _floor(layout, baseline, checkpoint) if self.is_tracked else baseline
        """The newest checkpoint that the folder has in full, with no need of a receipt."""
        self.layout, self.repository = layout, layout.repository
        self._baseline = baseline
        self._receipts = [each for each in receipts_of(family_of(layout)) if root in (None, each.root)]

    @cached_property
    def history(self) -> list[str]:
        """The checkpoint and those before it, newest first, without the baseline."""
        listing = self.repository.git("rev-list", "--first-parent", self.checkpoint, f"^{self._baseline}")
        return listing.decode().split()

    @cached_property
    def details(self) -> Details:
        """What the checkpoint records besides its files."""
        return self.repository.details(self.checkpoint)

    @cached_property
    def files(self) -> dict[bytes, TreeEntry]:
        """All the files of the checkpoint."""
        return self.repository.entries(self.checkpoint)

    @cached_property
    def changes(self) -> list[TreeChange]:
        """What `apply` would merge into the folder."""
        if self.floor == self.checkpoint:
            return []
        changes = self.repository.changes(self.floor, self.checkpoint)
        if not self._shared:
            return changes
        entries = cache(self.repository.entries)
        bases: dict[bytes, TreeEntry | None] = {path: old for path, old, _ in changes}
        for ancestor, receipt in self._shared:
            for name, found in receipt.files.items():
                path, is_own = os.fsencode(name), ancestor == receipt.history[0]
                bases[path] = entry_of_digest(found) if is_own else entries(ancestor).get(path)
        changes = [TreeChange(path, old, self.files.get(path)) for path, old in sorted(bases.items())]
        return [change for change in changes if change.old != change.new]

    @property
    def extras(self) -> dict[str, str | None]:
        """The digest with which each ignored or late file was last applied."""
        return {path: found for each in self._receipts for path, found in each.extras.items()}

    @property
    def deleted_private(self) -> dict[str, tuple[str, int, int, int]]:
        """The private files that earlier applies deleted, as `Receipt.private` has them."""
        return {path: found for each in self._receipts for path, found in each.private.items()}

    def base(self) -> str:
        """A commit that differs from the checkpoint by exactly `changes`."""
        if not self._shared:
            return self.floor
        if not self.changes:
            return self.checkpoint
        if self.repository.changes(newest := self._shared[-1][0], self.checkpoint) == self.changes:
            return newest
        return self.repository.commit_entries(self.checkpoint, {path: old for path, old, _ in self.changes})

    @cached_property
    def _shared(self) -> list[tuple[str, Receipt]]:
        """Each receipt with the newest checkpoint above the floor that it shares, oldest of those first."""
        if not self._receipts:
            return []
        above_floor = takewhile(lambda commit: commit != self.floor, self.history)
        age = {commit: number for number, commit in enumerate(above_floor)}
        found = [(next(filter(age.__contains__, each.history), ""), each) for each in self._receipts]
        return sorted((pair for pair in found if pair[0]), key=lambda pair: -age[pair[0]])


def _floor(layout: Layout, baseline: str, checkpoint: str) -> str:
    """A mount is the user's folder itself. Its forks, and earlier releases, note the floor in a file."""
    if layout.manifest.spec.mode == "mount":
        return checkpoint
    if applied := read_file(layout.applied).decode():
        return layout.repository.common_ancestor(applied, checkpoint)
    return baseline
