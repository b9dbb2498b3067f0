"""Finds the files in a sandbox's workdir that a checkpoint should hold, and fetches copies of them."""

import os
import stat
import tempfile
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TypeVar

from anyio import CancelScope, to_thread

from harness.errors import UsageError
from harness.sandbox import Sandbox, transfer
from harness.sandbox.transfer.listing import UNREADABLE, Parsed
from harness.workspace import rules
from harness.workspace.foreign import Foreign
from harness.workspace.ignores import MAX_RULE_BYTES, find_ignored, rule_files
from harness.workspace.layout import Layout, Manifest
from harness.workspace.shared import mounts_inside
from harness.workspace.ticks import Listing, Signature

T = TypeVar("T")


class Watcher:
    """As in git, a tracked file always counts, and any other counts unless it is ignored."""

    def __init__(self, layout: Layout, manifest: Manifest, tracked: set[bytes], foreign: Foreign) -> None:
        self._layout = layout
        self._workdir = manifest.spec.workdir
        self._manifest = manifest
        self.tracked = tracked
        self._tracked_folders = rules.folders_of(tracked)
        self.foreign = foreign
        self.skipped: list[bytes] = []
        """Files that would count, but cannot be stored, and folders that cannot be read."""
        in_use = {path.rpartition(b"/")[2] for path in tracked | self._tracked_folders}
        self._skip_names = [b".git", *(rules.DEPENDENCY_NAMES | rules.CACHE_NAMES) - in_use]
        self._parsed = Parsed()
        # These two hold for as long as the ignore files stay as they are.
        self._skip_folders: set[bytes] = set()
        self._is_ignored: dict[bytes, bool] = {}
        self._gitignores: Listing = {}

    async def list_all(self, box: Sandbox) -> Listing:
        mounted = mounts_inside(box, self._workdir)
        call = partial(
            transfer.list_files,
            box,
            self._workdir,
            skip_names=self._skip_names,
            skip_paths=self._skip_folders | mounted,
            mark_unreadable=True,
            parsed=self._parsed,
        )
        try:
            listing = await _as_anyone(call)
        except FileNotFoundError:
            return {}
        if UNREADABLE in listing.values():
            with suppress(UsageError):
                listing = await call(user="0")
        for path in mounted:
            listing.pop(path, None)
        return listing

    async def carry_over(self, box: Sandbox, work: set[bytes]) -> None:
        """Finds the foreign files again in another sandbox, where their signatures differ."""
        if self.foreign:
            self.foreign = self.foreign.carried_over(await self.list_all(box), self.tracked, work)

    def held_back(self, missing: set[bytes]) -> set[bytes]:
        """Of the paths that `list_work` left out, those that keep their last stored version."""
        held = missing & self.foreign.untouched
        if skipped := set(self.skipped):
            held.update(path for path in missing if not skipped.isdisjoint((path, *rules.parents(path))))
        return held

    async def list_work(self, box: Sandbox) -> Listing:
        listing = await self.list_all(box)
        gitignores = {path: listing[path] for path in listing if path.endswith(b".gitignore")}
        if gitignores != self._gitignores:
            self._gitignores, self._is_ignored = gitignores, {}
            if self._skip_folders:
                self._skip_folders = set()
                listing = await self.list_all(box)
        # What a mount shows beside the project, such as `.env`, is the user's whoever changes it.
        if self.foreign and self._manifest.spec.mode != "mount":
            await to_thread.run_sync(self.foreign.notice, listing, self.tracked)
        new = listing.keys() - self.tracked - self.foreign.untouched
        if unjudged := new - self._is_ignored.keys():
            await self._judge(box, await to_thread.run_sync(self._to_judge, listing, unjudged), listing)
        return await to_thread.run_sync(self._select, listing, new)

    @asynccontextmanager
    async def fetching(
        self, box: Sandbox, paths: Collection[bytes], max_bytes: int = rules.MAX_TOTAL_BYTES
    ) -> AsyncIterator[dict[bytes, bytes]]:
        """Yields where the copy of each path is. Those that vanished meanwhile are missing."""
        if not paths:
            yield {}
            return
        staging = tempfile.TemporaryDirectory(prefix="tmp_", dir=self._layout.folder)
        try:
            copies: dict[bytes, bytes] = {}
            for number, batch in enumerate(_distinct_in_any_case(paths)):
                folder = f"{staging.name}/{number}"
                call = partial(transfer.fetch_members, box, self._workdir, batch, folder)
                with suppress(FileNotFoundError):  # The workdir itself has gone.
                    arrived = await _as_anyone(partial(call, max_bytes=max_bytes))
                    copies |= await to_thread.run_sync(_locate, os.fsencode(folder), arrived)
            yield copies
        finally:
            with CancelScope(shield=True):
                await to_thread.run_sync(staging.cleanup)

    def _to_judge(self, listing: Listing, paths: set[bytes]) -> set[bytes]:
        """A marker that has just appeared bears on the files that came before it."""
        if any(path.endswith(rules.MARKERS) for path in paths):
            paths = listing.keys() - self.tracked - self.foreign.untouched
        return set(filter(rules.is_storable, paths))

    async def _judge(self, box: Sandbox, paths: set[bytes], listing: Listing) -> None:
        wanted = [p for p in rule_files(paths) if p in listing and _is_rule_file(listing[p])]
        async with self.fetching(box, wanted) as copies:
            files, folders = await to_thread.run_sync(
                find_ignored, self._layout, self._manifest, copies, paths, self._tracked_folders
            )
        self._is_ignored |= {path: path in files for path in paths}
        self._skip_folders |= {folder for folder in folders if folders.isdisjoint(rules.parents(folder))}

    def _select(self, listing: Listing, new: set[bytes]) -> Listing:
        self._is_ignored = {path: self._is_ignored[path] for path in new & self._is_ignored.keys()}
        unwanted = self.foreign.untouched.union(path for path in new if self._is_ignored.get(path))
        work = dict(listing)
        for path in unwanted:
            work.pop(path, None)
        self.skipped = sorted(
            path
            for path, (mode, size, _, _) in work.items()
            if size > rules.MAX_FILE_BYTES
            or mode == UNREADABLE.mode
            or ((stat.S_ISLNK(mode) or path in new) and not rules.is_storable(path, link=stat.S_ISLNK(mode)))
        )
        for path in self.skipped:
            del work[path]
        rules.check_size(f"{self._workdir} in the sandbox", len(work), sum(s[1] for s in work.values()))
        return work


def _is_rule_file(signature: Signature) -> bool:
    return stat.S_ISREG(signature[0]) and signature[1] <= MAX_RULE_BYTES


async def _as_anyone(call: Callable[..., Awaitable[T]]) -> T:
    """Root steps in for files that the sandbox's user cannot read. Not every engine has a root."""
    try:
        return await call()
    except PermissionError:
        with suppress(UsageError):
            return await call(user="0")
        raise


def _distinct_in_any_case(paths: Iterable[bytes]) -> list[list[bytes]]:
    """Keeps `README` and `readme` apart, which some hosts take for one file."""
    seen: Counter[str] = Counter()
    batches = defaultdict(list)
    for path in paths:
        batches[seen[rules.folded(path)]].append(path)
        seen[rules.folded(path)] += 1
    return list(batches.values())


def _locate(folder: bytes, paths: Iterable[bytes]) -> dict[bytes, bytes]:
    copies = {path: folder + b"/" + path for path in paths}
    return {path: copy for path, copy in copies.items() if not stat.S_ISDIR(os.lstat(copy).st_mode)}
