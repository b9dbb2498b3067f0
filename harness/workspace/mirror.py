"""Keeps a sandbox's workdir and the stored checkpoints in step.

A checkpoint lists the workdir, and fetches only the files whose signature differs from the ledger's.
The listing comes first, so a file that changes while it is fetched differs again next time.
"""

import dataclasses
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import anyio
from anyio import to_thread

from harness.sandbox import Sandbox
from harness.workspace import delivery, rules, shared
from harness.workspace.errors import WorkspaceError
from harness.workspace.foreign import Foreign
from harness.workspace.git import Git, records
from harness.workspace.layout import Layout, Ledger, read_file, replace_file
from harness.workspace.setup_cache import edited_by_setup
from harness.workspace.ticks import UNSETTLED, Listing, Ticks, differences
from harness.workspace.watcher import Watcher

_MAX_GIT_FILE_BYTES = 256 << 20


class Mirror:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._repository = layout.repository
        self._manifest = layout.read_manifest()
        self._spec = self._manifest.spec
        self._lock = anyio.Lock()
        self._ticks = Ticks()
        self._state: tuple[Watcher, Ledger] | None = None

    @property
    def skipped(self) -> list[str]:
        return list(map(os.fsdecode, self._state[0].skipped)) if self._state else []

    async def fill(self, box: Sandbox, commit: str | None, setup: str | None) -> str:
        async with self._working("fill"):
            try:
                return await self._fill(box, commit, setup)
            except PermissionError:
                if not await delivery.hand_over(box, self._spec):
                    raise
            return await self._fill(box, commit, setup)

    async def checkpoint(self, box: Sandbox, read: Callable[[], object] | None) -> str:
        async with self._working("checkpoint"):
            if not self._state:
                self._state = await to_thread.run_sync(self._load)
            watcher, ledger = self._state
            return await self._keep(watcher, await self._capture(box, watcher, ledger, read))

    async def discard_late_changes(self, box: Sandbox) -> str:
        return await self.fill(box, read_file(self._layout.latest).decode(), None)

    async def _fill(self, box: Sandbox, commit: str | None, setup: str | None) -> str:
        if commit and self._spec.from_host and self._spec.mode == "copy":
            paths = await self._paths(commit)
            shared.check_private(box, self._spec, paths)
            if setup or not await delivery.has_our_history(box, self._layout, self._manifest):
                return await self._copy(box, commit, paths, setup)
            return await self._catch_up(box, commit)
        await delivery.take_as_it_stands(box, self._spec)
        await delivery.run_setup(box, self._spec.workdir, setup)
        if not commit:
            return await self._take_baseline(box)
        if shared.is_live(box.spec, self._spec):
            return await self._watch_live(box, commit)
        return await self._catch_up(box, commit)

    async def _copy(self, box: Sandbox, commit: str, paths: set[bytes], setup: str | None) -> str:
        """Writes the files over whatever the image has there, but for those that only setup has edited."""
        send = partial(delivery.send_files, box, self._spec.workdir, self._repository, commit)
        watcher = await to_thread.run_sync(
            self._watcher, paths if commit == self._manifest.baseline else None
        )
        work, edited = await self._work(commit), edited_by_setup(box.spec.image)
        # Any other image may be a snapshot, with the agent's files from another turn.
        is_fresh = bool(setup) or edited is not None or not self._layout.latest.exists()
        if not is_fresh:
            await watcher.carry_over(box, work)
            edited = watcher.foreign.untouched
        kept = (edited or set()) & paths - work
        await delivery.send_surroundings(box, self._layout, self._manifest)
        await send(paths - kept if kept or not paths else None)
        if setup:
            before = await watcher.list_all(box)
            await delivery.run_setup(box, self._spec.workdir, setup)
            after = await watcher.list_all(box)
            kept |= {p for p in paths - work if before.get(p, UNSETTLED)[:3] != after.get(p, UNSETTLED)[:3]}
            await send(paths & work)
        if is_fresh:
            listing = await watcher.list_all(box)
            watcher.foreign = Foreign.of(listing, listing.keys() - paths - watcher.tracked | kept)
        else:
            listing = await watcher.list_work(box)
        await delivery.remove(box, self._spec.workdir, listing.keys() - paths - watcher.foreign.untouched)
        return await self._keep(watcher, self._ledger(commit, paths, listing))

    async def _catch_up(self, box: Sandbox, commit: str) -> str:
        """Writes only what differs, so that what has been built stays newer than its sources."""
        watcher = await to_thread.run_sync(self._watcher)
        await watcher.carry_over(box, await self._work(commit))
        found = await self._capture(box, watcher, None)
        changes = await to_thread.run_sync(self._repository.changes, found.commit, commit)
        await delivery.remove(box, self._spec.workdir, [change.path for change in changes if not change.new])
        written = {change.path for change in changes if change.new} - watcher.foreign.untouched
        await delivery.send_files(box, self._spec.workdir, self._repository, commit, written)
        ledger = self._ledger(commit, await self._paths(commit), await watcher.list_all(box))
        return await self._keep(watcher, ledger)

    async def _watch_live(self, box: Sandbox, commit: str) -> str:
        """Writes nothing: the files are the user's own, and may be newer than any checkpoint."""
        if self._layout.sandbox_ledger.exists():
            return commit
        if self._spec.mode != "mount":
            raise WorkspaceError(f"A fork cannot work in {self._spec.workdir}, which its parent shares.")
        watcher = await to_thread.run_sync(self._watcher)
        listing = await watcher.list_all(box)
        watcher.foreign = Foreign.of(listing, listing.keys() - watcher.tracked)
        stored = await to_thread.run_sync(Ledger.load, self._layout.source_ledger)
        return await self._keep(watcher, stored or self._ledger(commit, watcher.tracked, {}))

    async def _take_baseline(self, box: Sandbox) -> str:
        wanted = [b".git/index", b".git/info/exclude"]
        async with self._watcher().fetching(box, wanted, _MAX_GIT_FILE_BYTES) as copies:
            indexed = await to_thread.run_sync(self._read_git_folder, copies)
        ledger = await self._capture(box, await to_thread.run_sync(self._watcher, indexed), None)
        self._manifest = dataclasses.replace(self._manifest, baseline=ledger.commit)
        await to_thread.run_sync(self._layout.write_manifest, self._manifest)
        return await self._keep(await to_thread.run_sync(self._watcher), ledger)

    async def _capture(
        self, box: Sandbox, watcher: Watcher, ledger: Ledger | None, read: Callable[[], object] | None = None
    ) -> Ledger:
        listing = await watcher.list_work(box)
        listed_at = time.monotonic_ns()
        known = ledger.signatures if ledger else {}
        changed, deleted = await to_thread.run_sync(differences, known, listing)
        held = watcher.held_back(deleted)
        deleted -= held
        async with watcher.fetching(box, changed) as copies:
            if read:
                read()
            if ledger and not changed and not deleted:
                return ledger
            vanished = changed - copies.keys()
            parent = ledger.commit if ledger else None
            commit = await to_thread.run_sync(self._repository.commit, parent, copies, deleted | vanished)
        settled = await to_thread.run_sync(self._ticks.settle, listing, listed_at)
        return Ledger(commit, settled | dict.fromkeys(held | vanished, UNSETTLED))

    def _ledger(self, commit: str, paths: set[bytes], listing: Listing) -> Ledger:
        signatures = {path: listing.get(path, UNSETTLED) for path in paths}
        return Ledger(commit, self._ticks.settle(signatures, time.monotonic_ns()))

    async def _keep(self, watcher: Watcher, ledger: Ledger) -> str:
        if self._state != (watcher, ledger):
            await to_thread.run_sync(self._save, watcher, ledger)
        return ledger.commit

    def _save(self, watcher: Watcher, ledger: Ledger) -> None:
        watcher.foreign.save(self._layout.foreign)
        ledger.save(self._layout.sandbox_ledger)
        if not self._state or self._state[1].commit != ledger.commit:
            replace_file(self._layout.latest, ledger.commit.encode(), durable=True)
        self._state = (watcher, ledger)

    def _load(self) -> tuple[Watcher, Ledger]:
        if not (latest := read_file(self._layout.latest).decode()):
            raise WorkspaceError("No sandbox has this workspace yet: call `copy_in` or `restore` first.")
        ledger = Ledger.load(self._layout.sandbox_ledger)
        if ledger is None or ledger.commit != latest:
            ledger = self._ledger(latest, self._repository.paths(latest), {})
        return self._watcher(), ledger

    def _watcher(self, tracked: set[bytes] | None = None) -> Watcher:
        if tracked is None:
            tracked = self._repository.paths(self._manifest.baseline) if self._manifest.baseline else set()
        return Watcher(self._layout, self._manifest, tracked, Foreign.load(self._layout.foreign))

    def _read_git_folder(self, copies: Mapping[bytes, bytes]) -> set[bytes]:
        """Learns what the image's own repository tracks and ignores, with no need of git in the image."""
        plain = {path: os.fsdecode(copy) for path, copy in copies.items() if not os.path.islink(copy)}
        if exclude := plain.get(b".git/info/exclude"):
            replace_file(self._layout.excludes, Path(exclude).read_bytes())
        if index := plain.get(b".git/index"):
            git = Git.sealed(self._repository.folder, GIT_INDEX_FILE=index)
            return set(filter(rules.is_storable, records(git.attempt("ls-files", "-z")[1])))
        return set()

    async def _work(self, commit: str) -> set[bytes]:
        """The paths that the agent has changed by this checkpoint."""
        if (baseline := self._manifest.baseline) is None or baseline == commit:
            return set()
        return {each.path for each in await to_thread.run_sync(self._repository.changes, baseline, commit)}

    async def _paths(self, commit: str) -> set[bytes]:
        return await to_thread.run_sync(self._repository.paths, commit)

    @asynccontextmanager
    async def _working(self, action: str) -> AsyncIterator[None]:
        async with self._lock:
            try:
                yield
            except OSError as error:
                problem = f"Could not {action} the sandbox's {self._spec.workdir}: {error}."
                if isinstance(error, PermissionError):
                    problem += " The image's user must own that folder: choose another --workdir, or user."
                raise WorkspaceError(problem) from error
