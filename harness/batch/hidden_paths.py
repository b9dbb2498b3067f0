"""Keeps a batch's own files, and every task's check files, out of every task's workspace."""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from harness.errors import UsageError
from harness.workspace import WorkspaceSpec


class HiddenPaths:
    """The host's paths that no agent may see."""

    def __init__(self, paths: Iterable[str | Path] = ()) -> None:
        self._below: defaultdict[Path, set[Path]] = defaultdict(set)
        """For each folder, the hidden paths at any depth in it."""
        self._excluded: dict[str, tuple[str, ...]] = {}
        self.add(paths)

    def add(self, paths: Iterable[str | Path]) -> None:
        """Hide more files or folders."""
        for path in map(Path, map(os.path.realpath, paths)):
            for folder in (path, *path.parents):
                self._below[folder].add(path)
        self._excluded.clear()

    def check(self, workspace: WorkspaceSpec | None) -> None:
        """Raises UsageError if a hidden path could not be kept out."""
        if workspace is None or workspace.source is None or not workspace.from_host:
            return
        inside = self._below.get(source := Path(workspace.source), set())
        if source in inside:
            raise UsageError(f"check_files: {source} is a workspace, so it cannot be kept from the agent.")
        if inside and workspace.mode == "mount":
            raise UsageError(f"mount: the agent could read {min(inside)}. Move that out of the workspace.")

    def exclude_from(self, workspace: WorkspaceSpec | None) -> WorkspaceSpec | None:
        """The spec, with each hidden path that lies in its folder added to `exclude`."""
        if workspace is None or workspace.source is None or not workspace.from_host:
            return workspace
        if (source := workspace.source) not in self._excluded:
            paths = _fewest(self._below.get(Path(source), set()), Path(source))
            self._excluded[source] = tuple(sorted(os.path.relpath(path, source) for path in paths))
        return dataclasses.replace(workspace, exclude=(*workspace.exclude, *self._excluded[source]))


def _fewest(paths: set[Path], source: Path) -> set[Path]:
    """Replace paths with their folder if all its entries are hidden, since each session stores the list."""
    folders = {path.parent for path in paths} - {source, *source.parents}
    whole = {folder for folder in folders if folder.is_dir() and paths.issuperset(folder.iterdir())}
    return _fewest(whole | {path for path in paths if path.parent not in whole}, source) if whole else paths
