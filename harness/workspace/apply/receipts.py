"""Records which of the agent's files have reached the user.

A workspace and its forks are a family, and share their receipts: what one has applied is the merge base
for the others. Receipts live in the state folder, so they outlast the workspace that wrote them.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

from harness.home import state_folder
from harness.workspace.store.layout import Layout, read_file, replace_file


@dataclass(frozen=True)
class Receipt:
    """What one apply delivered."""

    id: str
    """That of the apply's backup. Ids sort by time."""
    family: str
    root: str
    """The folder that received it."""
    history: list[str]
    """The checkpoint and those before it, newest first, without the baseline."""
    files: dict[str, str | None]
    """The checkpoint's digest of each delivered file. None is a deletion."""
    extras: dict[str, str | None] = field(default_factory=dict)
    """The same for ignored and late files."""
    private: dict[str, tuple[str, int, int, int]] = field(default_factory=dict)
    """The digest, permissions, user and group of each private file that it deleted."""

    @property
    def location(self) -> Path:
        """The file that the receipt is saved in."""
        return _families() / self.family / f"{self.id}.json"

    def encode(self) -> bytes:
        """The receipt as JSON."""
        return json.dumps(vars(self)).encode()

    def save(self) -> None:
        """Writes the receipt durably, so that its files count as applied."""
        self.location.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        replace_file(self.location, self.encode(), durable=True)

    def without(self, paths: Collection[str]) -> Self:
        """The same receipt, less these paths."""
        files = {path: found for path, found in self.files.items() if path not in paths}
        extras = {path: found for path, found in self.extras.items() if path not in paths}
        return replace(self, files=files, extras=extras)

    def retract(self, restored: Collection[str]) -> None:
        """Makes this work unapplied again. Later applies built on it, so they lose the restored paths too."""
        for later in receipts_of(self.family):
            if later.id > self.id and later.root == self.root and (rest := later.without(restored)) != later:
                rest.save()
        self.location.unlink(missing_ok=True)


def family_of(layout: Layout) -> str:
    """The name of a workspace's family. Those from before there were names go by source and baseline."""
    if name := read_file(layout.family).decode():
        return name
    manifest = layout.manifest
    return f"{manifest.baseline}-{_short_hash(manifest.spec.source or layout.folder)}"


def register(layout: Layout) -> str:
    """Keeps the receipts of a workspace's family for as long as it exists. Returns the family's name."""
    members = _families() / (family := family_of(layout)) / "members"
    members.mkdir(parents=True, exist_ok=True)
    # Relative, so that the state folder can be moved.
    target = os.path.relpath(layout.folder.resolve(), members.resolve())
    with suppress(FileExistsError):
        (members / _short_hash(target)).symlink_to(target)
    return family


def sweep_families(older_than: float) -> None:
    """Removes the receipts of families that have no workspace left, and no news since that time."""
    for family in _families().glob("*"):
        with suppress(OSError):
            if family.stat().st_mtime < older_than and not any(map(Path.exists, family.glob("members/*"))):
                shutil.rmtree(family)


def receipts_of(family: str) -> list[Receipt]:
    """The receipts of all members of a family, oldest first."""
    stored = map(read_file, sorted((_families() / family).glob("*.json")))
    return [Receipt(**json.loads(each)) for each in stored if each]


def _families() -> Path:
    return state_folder() / "receipts"


def _short_hash(path: str | Path) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]
