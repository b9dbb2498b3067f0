"""A project's files over the life of one session."""

import dataclasses
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from harness.errors import UsageError
from harness.locks import locked
from harness.workspace.commits.refs import Ref, describe
from harness.workspace.details import Details, LeftBehind
from harness.workspace.errors import WorkspaceError
from harness.workspace.layout import Layout, Manifest, read_file, replace_file
from harness.workspace.merge import merge
from harness.workspace.repository import FileChange, share
from harness.workspace.spec import WorkspaceSpec
from harness.workspace.survey import Survey
from harness.workspace.transaction import write_all

if TYPE_CHECKING:
    from harness.sandbox import Sandbox
    from harness.workspace.mirror import Mirror


class Workspace:
    """Checkpoints of a sandbox's workdir, kept in a folder on the host.

    Methods that take a sandbox are async. The others block, and need no sandbox. Wherever a
    checkpoint may be left out, the latest is meant.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        """Opens a workspace that `create` or `fork` made."""
        self.folder = Path(folder).absolute()
        self._layout = Layout(self.folder)
        self._repository = self._layout.repository
        self.spec: WorkspaceSpec = self._layout.read_manifest().spec

    @classmethod
    def create(cls, folder: str | os.PathLike[str], found: Survey) -> Self:
        """Stores the surveyed files as the baseline. This can run while the sandbox starts."""
        from harness.workspace.baseline import store_baseline

        with _building(folder) as layout:
            layout.repository.create()
            manifest = store_baseline(layout, found) if found.spec.from_host else Manifest(found.spec)
            layout.write_manifest(manifest)
        return cls(folder)

    @property
    def baseline(self) -> str | None:
        """The checkpoint that diffs start from. A sandbox's own folder has none until `copy_in`."""
        return self._layout.read_manifest().baseline

    @property
    def latest(self) -> str | None:
        return read_file(self._layout.latest).decode() or self.baseline

    async def copy_in(self, box: "Sandbox", *, setup: str | None = None) -> str:
        """Fills a session's first sandbox, or takes its folder as it stands. Returns the baseline."""
        return await self._mirror.fill(box, self.baseline, setup)

    async def restore(
        self, box: "Sandbox", checkpoint: str | None = None, *, setup: str | None = None
    ) -> str:
        """Makes a new sandbox's files those of a checkpoint.

        In a snapshot of an earlier sandbox, ignored files and the agent's commits are kept.
        """
        return await self._mirror.fill(box, self._resolve(checkpoint), setup)

    async def checkpoint(self, box: "Sandbox", *, read: Callable[[], object] | None = None) -> str:
        """Stores the workdir as it is now. Gives the last id again if nothing has changed.

        `read` is called once the sandbox has been read: what happens there later is not in the checkpoint.
        """
        return await self._mirror.checkpoint(box, read)

    async def discard_late_changes(self, box: "Sandbox") -> str:
        """Puts the sandbox back to the latest checkpoint, as after a check, so that nothing since is work.

        What was written since is stored apart, and named as "late". Returns a checkpoint with the same diff.
        """
        return await self._mirror.discard_late_changes(box)

    def left_behind(self, checkpoint: str | None = None) -> list[LeftBehind]:
        """What was made in the sandbox and is not in the diff, each with its reason."""
        return list(self._details(checkpoint).left_behind)

    def commits(self, checkpoint: str | None = None) -> list[Ref]:
        """The branches, tags, stashes and detached head that hold the agent's commits."""
        return describe(self._layout, self._details(checkpoint).git)

    @property
    def skipped(self) -> list[str]:
        """Files that the last checkpoint could not hold: too large, unreadable, or oddly named."""
        return self._mirror.skipped

    def fork(
        self, folder: str | os.PathLike[str], checkpoint: str | None = None, *, workdir: str | None = None
    ) -> "Workspace":
        """Makes a workspace that goes on from a checkpoint, and outlives this one.

        The fork of a mounted workspace is a copy, so that the parent's files never change.
        """
        checkpoint = self._resolve(checkpoint)
        manifest, parent = self._layout.read_manifest(), self._layout
        with _building(folder) as child:
            child.repository.create(sharing=self._repository)
            share(parent.overlay, child.overlay)
            share(parent.ignores, child.ignores)
            child.excludes.write_bytes(read_file(parent.excludes))
            child.foreign.write_bytes(read_file(parent.foreign))
            if checkpoint:
                child.latest.write_text(checkpoint)
                child.applied.write_text(self._merge_base(checkpoint))
            mode = "copy" if self.spec.mode == "mount" else self.spec.mode
            spec = dataclasses.replace(self.spec, mode=mode, workdir=workdir or self.spec.workdir)
            child.write_manifest(dataclasses.replace(manifest, spec=spec))
        return Workspace(folder)

    def diff(self, checkpoint: str | None = None, *, since: str | None = None) -> bytes:
        """All that changed since the baseline, or since another checkpoint, as a patch for `git apply`."""
        manifest, checkpoint = self._layout.read_manifest(), self._resolve(checkpoint)
        base = self._resolve(since) if since else manifest.baseline
        if not base or not checkpoint or checkpoint == base:
            return b""
        return self._repository.patch(base, checkpoint, manifest.patch_prefix)

    def diffstat(self, checkpoint: str | None = None) -> list[FileChange]:
        baseline, checkpoint = self.baseline, self._resolve(checkpoint)
        if not baseline or not checkpoint or checkpoint == baseline:
            return []
        return self._repository.diffstat(baseline, checkpoint)

    def has_unapplied(self, checkpoint: str | None = None) -> bool:
        """Whether there is work that exists only here."""
        checkpoint = self._resolve(checkpoint)
        if not checkpoint or (base := self._merge_base(checkpoint)) == checkpoint:
            return False
        return bool(self._repository.changes(base, checkpoint))

    def apply(
        self, checkpoint: str | None = None, *, into: str | os.PathLike[str] | None = None
    ) -> list[str]:
        """Merges what is not yet applied into the source, and returns the paths that changed.

        Raises ConflictError, having changed nothing, if the user's edits are in the way.
        """
        target = into or self.spec.source
        if target is None:
            raise UsageError("This session has no folder on the host. Take its patch from `farhand diff`.")
        if not (checkpoint := self._resolve(checkpoint)):
            return []
        root = os.fsencode(os.path.realpath(target))
        is_source = os.fsdecode(root) == self.spec.source or self.spec.source is None
        try:
            with locked(os.fsdecode(root)):
                base = self._merge_base(checkpoint) if is_source else self.baseline
                if base is None or base == checkpoint:
                    return []
                changes = self._repository.changes(base, checkpoint)
                written = write_all(root, merge(self._repository, changes, root))
        except OSError as error:
            raise WorkspaceError(f"Nothing was applied to {target}: {error}") from error
        if is_source:
            replace_file(self._layout.applied, checkpoint.encode(), durable=True)
        return list(map(os.fsdecode, written))

    def remove(self) -> None:
        """Deletes the checkpoints, applied or not. Forks keep theirs."""
        self._layout.source_packs.unlink(missing_ok=True)
        shutil.rmtree(self.folder)

    @cached_property
    def _mirror(self) -> "Mirror":
        # Imported late: `diff` and `apply` should not pay for gRPC.
        from harness.workspace.mirror import Mirror

        return Mirror(self._layout)

    def _resolve(self, checkpoint: str | None) -> str | None:
        if checkpoint is not None and not re.fullmatch(r"[0-9a-f]{40}", checkpoint):
            raise UsageError(f"{checkpoint!r} is not a checkpoint's id.")
        return checkpoint or self.latest

    def _details(self, checkpoint: str | None) -> Details:
        checkpoint = self._resolve(checkpoint)
        return self._repository.details(checkpoint) if checkpoint else Details()

    def _merge_base(self, checkpoint: str) -> str:
        """The newest state on the way to a checkpoint that the source has already received."""
        if self.spec.mode == "mount":
            return checkpoint
        if applied := read_file(self._layout.applied).decode():
            return self._repository.common_ancestor(applied, checkpoint)
        return self.baseline or checkpoint


@contextmanager
def _building(folder: str | os.PathLike[str]) -> Iterator[Layout]:
    """The manifest comes last, so a folder with checkpoints but without one is left from a crash."""
    layout = Layout(Path(folder).absolute())
    if layout.repository.folder.exists() and not layout.manifest.exists():
        shutil.rmtree(layout.folder)
    layout.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if any(layout.folder.iterdir()):
        raise UsageError(f"A workspace needs an empty folder of its own, and {layout.folder} is in use.")
    try:
        yield layout
    except BaseException as error:
        shutil.rmtree(layout.folder, ignore_errors=True)
        if isinstance(error, OSError):
            raise WorkspaceError(f"Could not store the workspace: {error}") from error
        raise
