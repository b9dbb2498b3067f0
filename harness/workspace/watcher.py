"""Finds the files in a sandbox's workdir that a checkpoint should hold, and fetches copies of them."""

import stat
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial

from anyio import to_thread

from harness.errors import UsageError
from harness.sandbox import Sandbox, transfer
from harness.sandbox.transfer.listing import UNREADABLE, Parsed
from harness.workspace import rules
from harness.workspace.fetch import fetching, retry_as_root
from harness.workspace.foreign import Foreign
from harness.workspace.ignores import MAX_RULE_BYTES, find_ignored, rule_files
from harness.workspace.layout import Layout, Manifest
from harness.workspace.shared import mounts_inside
from harness.workspace.ticks import Listing, Signature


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
            listing = await retry_as_root(call)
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

    def fetching(
        self, box: Sandbox, paths: Collection[bytes], max_bytes: int = rules.MAX_TOTAL_BYTES
    ) -> AbstractAsyncContextManager[dict[bytes, bytes]]:
        return fetching(box, self._workdir, paths, self._layout.folder, max_bytes)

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
