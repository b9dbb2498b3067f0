"""Lists a sandbox's workdir, and decides which of its files are work.

A file is work if it was copied in, if a checkpoint has held it, if the sandbox's git tracks it, if an include
pattern names it, or if it was moved from such a file. Any other is work unless it is ignored or generated.
"""

import os
import stat
from collections import Counter
from collections.abc import Collection, Set
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial

from harness.concurrency import finish_in_thread, in_thread
from harness.errors import UsageError
from harness.sandbox import Sandbox, transfer
from harness.sandbox.transfer.listing import EMPTY_FOLDER, SKIPPED_FOLDER, UNREADABLE, Parsed
from harness.workspace.select import rules
from harness.workspace.select.ignores import MAX_RULE_BYTES, find_generated, find_ignored, rule_files
from harness.workspace.select.selection import Selection
from harness.workspace.select.setup_files import SetupFiles
from harness.workspace.store.details import LeftBehindReason
from harness.workspace.store.layout import Layout
from harness.workspace.store.signatures import Listing, Signature, differences
from harness.workspace.sync.fetch import fetching, retry_as_root
from harness.workspace.sync.host_paths import mounts_inside

MAX_WATCHED_IN_IGNORED_FOLDER = 20_000
"""An ignored folder with more files than this is no longer listed, and none of it is stored."""


class ChangeScanner:
    """Follows one sandbox's workdir from checkpoint to checkpoint."""

    def __init__(self, layout: Layout, tracked: set[bytes], setup_files: SetupFiles) -> None:
        """`tracked` are the files of the baseline."""
        self.layout = layout
        self._workdir = layout.manifest.spec.workdir
        self._includes = [os.fsencode(pattern) for pattern in layout.manifest.spec.include]
        self.setup_files = setup_files
        self._kept: set[bytes] = set()
        """Files outside the baseline that are work, whatever is ignored."""
        self.track(tracked)
        self._parsed = Parsed()
        self.suspects: set[bytes] = set()
        """The paths whose signature may not be the stored one. `select` adds each that it sees change."""
        self.worktrees: tuple[bytes, ...] = ()
        # These hold for as long as the ignore files stay as they are.
        self._gitignores: Listing = {}
        self._verdicts: dict[bytes, LeftBehindReason | None] = {}
        self._skip_folders: dict[bytes, LeftBehindReason] = {}

    def track(self, baseline: set[bytes]) -> None:
        """Takes these files as the baseline."""
        self.tracked = baseline
        self.listing: Listing = {}
        """The one that `select` last sorted."""
        self._notable: set[bytes] = set()
        """The entries of that listing that are ignore files, or not plain files of work."""
        self._tracked_folders = rules.folders_of(baseline)
        self.work_folders = set(self._tracked_folders)
        self._skip_names = rules.GENERATED_NAMES - set(map(os.path.basename, self.work_folders))

    def set_worktrees(self, folders: tuple[bytes, ...]) -> None:
        """Stores new files in these linked worktrees with the ignored ones: each is a copy of the project."""
        if folders != self.worktrees:
            self.worktrees, self._verdicts = folders, {}

    def skipped_folders(self) -> Listing:
        """The folders that listings have learnt to skip, as those show them."""
        return dict.fromkeys(self._skip_folders, SKIPPED_FOLDER)

    def keep(self, paths: Set[bytes]) -> bool:
        """Counts these paths as work from now on. Returns whether a listing may have skipped some."""
        new = set(filter(rules.is_storable, paths - self.tracked - self._kept))
        self._kept |= new
        folders = rules.folders_of(new) - self.work_folders
        self.work_folders |= folders
        names = self._skip_names.intersection(map(os.path.basename, folders))
        opened = folders & self._skip_folders.keys()
        self._skip_names -= names
        for folder in opened:
            del self._skip_folders[folder]
        return bool(names or opened)

    async def list_all(self, box: Sandbox) -> Listing:
        """Each file and link, and each folder that is empty or is skipped as generated, bulky or `.git`."""
        return await self._list(box, self._skip_names, self._skip_folders.keys(), self._parsed)

    async def carry_over(self, box: Sandbox, work: set[bytes]) -> None:
        """Finds the setup files again in another sandbox, where their signatures differ."""
        if self.setup_files:
            self.setup_files = self.setup_files.carried_over(await self.list_all(box), self.tracked, work)

    async def select(self, box: Sandbox, listing: Listing) -> Selection:
        """Sorts the entries of `list_all`. It fetches the ignore files that bear on new ones."""
        changed, gone = differences(self.listing, listing)
        notable = {path for path in self._notable - gone | changed if self._is_notable(path, listing[path])}
        self.listing, self._notable = listing, notable
        self.suspects |= changed | gone
        gitignores = {path: listing[path] for path in notable if path.endswith(b".gitignore")}
        self._skip_folders = {path: why for path, why in self._skip_folders.items() if path in listing}
        if gitignores != self._gitignores:
            self._gitignores, self._verdicts = gitignores, {}
            if "over budget" in self._skip_folders.values():
                self._skip_folders = {}
                return await self.select(box, await self.list_all(box))
        # What a mount shows beside the project, such as `.env`, is the user's whoever changes it.
        if self.setup_files and self.layout.manifest.spec.mode != "mount":
            await finish_in_thread(self.setup_files.notice, listing, self.tracked)
        new = notable - self.tracked - self._kept - self.setup_files.untouched
        if unjudged := new - self._verdicts.keys():
            # A marker that has just appeared bears on the files that came before it.
            has_marker = any(path.endswith(rules.MARKERS) for path in unjudged)
            await self._judge(box, new if has_marker else unjudged, listing)
        return await finish_in_thread(self._sort, listing, notable, new)

    def differing_from(self, stored: Listing) -> set[bytes]:
        """The `suspects` that were new, changed or gone at the last `select`. It forgets the others."""
        self.suspects = {path for path in self.suspects if stored.get(path) != self.listing.get(path)}
        return self.suspects

    async def list_unskipped(self, box: Sandbox) -> Listing:
        """As `list_all`, but with what is inside generated and bulky folders."""
        return await self._list(box, frozenset(), frozenset(), Parsed())

    def fetching(
        self, box: Sandbox, paths: Collection[bytes], max_bytes: int = rules.MAX_TOTAL_BYTES
    ) -> AbstractAsyncContextManager[dict[bytes, bytes]]:
        """Copies files of the workdir to the host for the length of a block, as `fetch.fetching` does."""
        return fetching(box, self._workdir, paths, self.layout.folder, max_bytes)

    async def _list(
        self, box: Sandbox, skip_names: Set[bytes], skip_folders: Set[bytes], parsed: Parsed
    ) -> Listing:
        mounted = mounts_inside(box, self._workdir)
        call = partial(
            transfer.list_files,
            box,
            self._workdir,
            skip_names=[b".git", *skip_names],
            skip_paths=[*skip_folders, *mounted],
            mark_unreadable=True,
            mark_folders=True,
            parsed=parsed,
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

    async def _judge(self, box: Sandbox, paths: set[bytes], listing: Listing) -> None:
        """Decides for each new path why it is not work, if it is not."""
        self._verdicts |= dict.fromkeys(paths)
        generated, folders = await in_thread(find_generated, paths, listing, self._tracked_folders)
        self._verdicts |= generated
        self._skip_folders |= {path: folders[path] for path in folders.keys() - self.work_folders}
        files = {path for path in paths - generated.keys() if not stat.S_ISDIR(listing[path][0])}
        files = {path for path in files if rules.is_storable(path) and not self._is_included(path)}
        if not files:
            return
        wanted = [path for path in rule_files(files) if path in listing and _is_rule_file(listing[path])]
        try:
            async with self.fetching(box, wanted) as copies:
                ignored, ignored_folders = await in_thread(
                    find_ignored, self.layout, copies, files, self.work_folders
                )
        except BaseException:
            self._verdicts = {}
            raise
        for path in ignored | {path for path in files if path.startswith(self.worktrees)}:
            why: LeftBehindReason = "ignored" if path in ignored else "worktree"
            self._verdicts[path] = "secret" if rules.is_secret_path(path) else why
        if len(self._verdicts) > MAX_WATCHED_IN_IGNORED_FOLDER:
            sizes = Counter(parent for path in self._verdicts for parent in rules.parents(path))
            for folder in ignored_folders:
                is_wanted = any(rules.may_match_below(pattern, folder) for pattern in self._includes)
                if sizes[folder] > MAX_WATCHED_IN_IGNORED_FOLDER and not is_wanted:
                    self._skip_folders[folder] = "over budget"

    def _is_included(self, path: bytes) -> bool:
        """As on the way in, a secret in an included folder needs a pattern of its own."""
        if not self._includes:
            return False
        steps = [*rules.parents(path), path]
        secrets = [index for index, step in enumerate(steps) if rules.looks_secret(os.path.basename(step))]
        named = steps[max(secrets, default=0) :]
        return any(rules.matches(p, step, is_file=step == path) for p in self._includes for step in named)

    def _is_notable(self, path: bytes, signature: Signature) -> bool:
        is_plain = stat.S_ISREG(signature[0]) and signature[1] <= rules.MAX_FILE_BYTES
        is_work = path in self.tracked or path in self._kept
        return not is_plain or not is_work or path.endswith(b".gitignore")

    def _sort(self, listing: Listing, notable: set[bytes], new: set[bytes]) -> Selection:
        self._verdicts = {path: self._verdicts[path] for path in new}
        selection = Selection(dict(listing), {}, {})
        for path in self.setup_files.untouched:
            selection.work.pop(path, None)
        selection.git_folders = git_folders({path: listing[path] for path in notable})
        for path in notable:
            if os.path.basename(path) == b".git":
                selection.work.pop(path, None)
            elif path in selection.work:
                self._place(selection, path, listing[path])
        selection.fit_ignored()
        return selection

    def _place(self, selection: Selection, path: bytes, signature: Signature) -> None:
        """Takes an entry out of the work, if it is not a file that belongs there and can be stored."""
        is_folder = stat.S_ISDIR(signature[0])
        reason = (self._why_folder_is_left if is_folder else self._why_file_is_left)(path, signature)
        if reason or is_folder:
            del selection.work[path]
        if reason is None:
            return
        # Later listings will show only the folder.
        if skipped := next((folder for folder in rules.parents(path) if folder in self._skip_folders), None):
            selection.left[skipped + b"/"] = self._skip_folders[skipped]
        else:
            selection.left[path + b"/" if is_folder else path] = reason
            if reason in ("ignored", "worktree"):
                selection.ignored[path] = signature

    def _why_folder_is_left(self, path: bytes, signature: Signature) -> LeftBehindReason | None:
        if signature == EMPTY_FOLDER:
            return None if path in self.work_folders else self._verdicts.get(path) or "empty folder"
        return self._skip_folders.get(path) or self._verdicts.get(path) or "cache"

    def _why_file_is_left(self, path: bytes, signature: Signature) -> LeftBehindReason | None:
        mode, size, _, _ = signature
        verdict = self._verdicts.get(path)
        if verdict not in (None, "ignored", "worktree"):
            return verdict
        if signature == UNREADABLE:
            return "over budget" if verdict else "unreadable"
        if not rules.is_storable(path, link=stat.S_ISLNK(mode)):
            return "unsupported"
        return verdict or ("too large" if size > rules.MAX_FILE_BYTES else None)


def git_folders(listing: Listing) -> list[bytes]:
    """Where a listing has a `.git` folder."""
    skipped = (path for path, signature in listing.items() if signature == SKIPPED_FOLDER)
    return [path for path in skipped if os.path.basename(path) == b".git"]


def _is_rule_file(signature: Signature) -> bool:
    return stat.S_ISREG(signature[0]) and signature[1] <= MAX_RULE_BYTES
