"""Repacks the checkpoints' git objects into few, small files.

`git gc` would drop them all, since no ref leads to a checkpoint, and would rewrite the packs that sessions
share. So this merges packs as `git repack --geometric` does, but by the objects' ids. A pack is merged only
with at least half its size in newer data, which bounds the work for each stored byte.
"""

import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from harness.locks import locked, try_lock, unlock_and_close
from harness.workspace.errors import GitError
from harness.workspace.git import Git, lines

logger = logging.getLogger(__name__)

MAX_LOOSE_OBJECTS = 256
MAX_SMALL_PACKS = 8
_WORTH_MERGING_BYTES = 2 << 20
_WORTH_SHARING_BYTES = 64 << 10
_TEMPORARY = ("tmp_", "fast_import_crash_")
_STARTED = time.time() - 0.1
"""Before this process wrote anything, even by the coarser clock that dates files."""


class _Stored(NamedTuple):
    """A loose object or a pack."""

    size: int
    path: str


class ObjectFolder:
    """The object files of a checkpoint repository: locked, swept and merged. `Repository` builds on it."""

    def __init__(self, git_dir: Path) -> None:
        self.folder = git_dir
        self.git = Git.sealed(git_dir)
        self.objects = git_dir / "objects"
        self.packs = self.objects / "pack"
        self._is_swept = False
        self._failed_bytes = 0

    def lock_against_merging(self) -> AbstractContextManager[object]:
        """No file is merged away during the block, so one pass over the folder finds every object."""
        return locked(self.objects, "the stored checkpoints")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Encloses a write of objects. If it fails, git's drafts go, unless another write is under way."""
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            try_lock(descriptor, shared=True)  # No wait: the process that removes drafts may be stopped.
            yield
        except BaseException:
            with suppress(OSError):
                if try_lock(descriptor):
                    self._remove_drafts(float("inf"))
            raise
        finally:
            unlock_and_close(descriptor)

    def compact(self) -> None:
        """Stores recent objects as deltas of each other, if enough have gathered, and keeps every one.

        It also removes what a killed process left half written, here and in the workspace's folder, so
        only the process that runs the session may call it. Other threads and processes may use the
        repository meanwhile. A failure is logged, and changes nothing.
        """
        try:
            if not self._is_swept:
                self._is_swept = True
                self._sweep()
            if any(self._plan()):
                with locked(self.packs, wait=False):
                    self._merge(*self._plan())  # Another thread may have done it meanwhile.
        except (OSError, GitError) as error:
            logger.info("Could not compact %s: %s", self.folder, error)

    def _sweep(self) -> None:
        remove_temporary(self.folder.parent, _STARTED)
        self._remove_drafts(_STARTED)
        for file in self.packs.glob("pack-*"):
            is_whole = file.with_suffix(".pack").exists() and file.with_suffix(".idx").exists()
            if not is_whole and file.stat().st_mtime < _STARTED:
                file.unlink()

    def _remove_drafts(self, before: float) -> None:
        for folder in (self.folder, self.objects, self.packs, *self.objects.glob("??")):
            remove_temporary(folder, before)

    def _plan(self) -> tuple[list[_Stored], list[_Stored]]:
        """The loose objects and the packs to merge now. There are none unless it pays."""
        loose, packs = list(self._loose()), sorted(self._private_packs())
        total, count = sum(size for size, _ in loose), 0
        for number, (size, _) in enumerate(packs, 1):
            count = number if size <= 2 * total else count
            total += size
        sizes = [size for size, _ in loose + packs[:count]]
        pays = (
            len(loose) > MAX_LOOSE_OBJECTS
            or count > MAX_SMALL_PACKS
            or sum(sizes) - max(sizes, default=0) > _WORTH_MERGING_BYTES
        )
        if pays and 2 * self._failed_bytes < sum(sizes) < shutil.disk_usage(self.objects).free:
            return loose, packs[:count]
        return [], []

    def _loose(self) -> Iterator[_Stored]:
        for folder in (f"{self.objects}/{name}" for name in os.listdir(self.objects) if len(name) == 2):
            for path in (f"{folder}/{name}" for name in os.listdir(folder) if len(name) == 38):
                status = os.stat(path)
                if status.st_nlink == 1 or status.st_size < _WORTH_SHARING_BYTES:
                    yield _Stored(status.st_size, path)

    def _private_packs(self) -> Iterator[_Stored]:
        names = set(os.listdir(self.packs))
        for stem in (name.removesuffix(".pack") for name in names if name.endswith(".pack")):
            if f"{stem}.idx" in names and f"{stem}.keep" not in names:
                status = os.stat(path := f"{self.packs}/{stem}.pack")
                if status.st_nlink == 1:
                    yield _Stored(status.st_size, path)

    def _merge(self, loose: list[_Stored], packs: list[_Stored]) -> None:
        """The new pack is on the disk before anything goes, so a kill at worst leaves an object twice."""
        if not loose and not packs:
            return
        self._failed_bytes = sum(size for size, _ in loose + packs)
        ids = [os.fsencode(path[-41:].replace("/", "")) for _, path in loose]
        old = [Path(path) for _, path in packs]
        for pack in old:
            index = self.git("show-index", stdin=pack.with_suffix(".idx").read_bytes())
            ids += [line.split()[1] for line in index.splitlines()]
        with scratch_folder(self.folder.parent) as scratch:
            name = self._write_pack(ids, scratch)
            with self.lock_against_merging():
                for suffix in (".pack", ".idx"):
                    os.replace(f"{scratch}/{name}{suffix}", self.packs / f"{name}{suffix}")
                fsync_path(self.packs)
                for pack in old:
                    for suffix in (".idx", ".pack", ".rev") if pack.stem != name else ():
                        pack.with_suffix(suffix).unlink(missing_ok=True)
                for _, path in loose:
                    os.unlink(path)
        self._failed_bytes = 0

    def _write_pack(self, ids: list[bytes], folder: str) -> str:
        """Returns the pack's name. Git drafts it in its main object folder, so `folder` is made that."""
        git = self.git.writing_to(Path(folder), self.objects)
        options = ("--quiet", "--delta-base-offset", "--depth=250", "--threads=1", "--window-memory=256m")
        digest = git("pack-objects", *options, f"{folder}/pack", stdin=lines(ids))
        return f"pack-{digest.decode().strip()}"


def scratch_folder(under: Path) -> tempfile.TemporaryDirectory[str]:
    """A temporary folder, so named that `remove_temporary` finds it if the process is killed."""
    return tempfile.TemporaryDirectory(prefix="tmp_", dir=under)


def remove_temporary(folder: Path, before: float) -> None:
    """Removes the temporary files and folders in `folder` that were last written before a time."""
    for path in (folder / name for name in os.listdir(folder) if name.startswith(_TEMPORARY)):
        with suppress(OSError):
            if path.lstat().st_mtime < before:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def fsync_path(path: str | bytes | Path) -> None:
    """Flushes a file or a directory to the disk. A link has nothing to flush."""
    if not os.path.islink(path):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
