"""Keeps a sandbox's workdir and the stored checkpoints in step.

A checkpoint lists the workdir, and fetches only the files whose signature differs from the ledger's.
The listing comes first, so a file that changes while it is fetched differs again next time.
"""

import dataclasses
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import anyio
from anyio import to_thread

from harness.sandbox import Sandbox
from harness.workspace import delivery, rules
from harness.workspace.errors import SetupError, WorkspaceError
from harness.workspace.git import Git, records
from harness.workspace.layout import SETTLED_NS, UNSETTLED, Layout, Ledger, read_file, replace_file
from harness.workspace.watcher import Listing, Watcher

SETUP_TIMEOUT = 3600
_SHOWN_OUTPUT_BYTES = 8000


class Mirror:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._repository = layout.repository
        self._manifest = layout.read_manifest()
        self._spec = self._manifest.spec
        self._lock = anyio.Lock()
        self._state: tuple[Watcher, Ledger] | None = None
        self._newest_change = (0, 0)
        """The latest change time seen in the sandbox, and when by the host's clock it was first seen."""

    @property
    def skipped(self) -> list[str]:
        return list(map(os.fsdecode, self._state[0].skipped)) if self._state else []

    async def fill(self, box: Sandbox, commit: str | None, setup: str | None) -> str:
        async with self._lock:
            with self._explaining("copy the workspace to"):
                if not self._spec.from_host:
                    await run_setup(box, self._spec.workdir, setup)
                    return await (self._catch_up(box, commit) if commit else self._take_baseline(box))
                assert commit
                if self._spec.mode == "mount":
                    await run_setup(box, self._spec.workdir, setup)
                    return await self._watch_mount(box, commit)
                return await self._copy(box, commit, setup)

    async def checkpoint(self, box: Sandbox) -> str:
        async with self._lock:
            with self._explaining("checkpoint"):
                watcher, ledger = self._state or await to_thread.run_sync(self._load)
                return await self._keep(watcher, await self._capture(box, watcher, ledger))

    async def _copy(self, box: Sandbox, commit: str, setup: str | None) -> str:
        workdir, baseline = self._spec.workdir, self._manifest.baseline
        tracked = await self._paths(baseline)
        paths = tracked if commit == baseline else await self._paths(commit)
        await delivery.send_surroundings(box, self._layout, self._manifest)
        await delivery.send_files(box, workdir, self._repository, commit)
        if setup:
            await run_setup(box, workdir, setup)
            await delivery.send_files(box, workdir, self._repository, commit)
        watcher = await self._watcher(tracked)
        listing = await watcher.list_all(box)
        # The image may have its own copy of a file that the agent has deleted.
        if stale := (tracked - paths) & listing.keys():
            await delivery.remove(box, workdir, stale)
        watcher.foreign = listing.keys() - paths - tracked
        signatures = dict.fromkeys(paths, UNSETTLED) | {p: listing[p] for p in paths & listing.keys()}
        return await self._keep(watcher, Ledger(commit, self._settled(signatures, time.monotonic_ns())))

    async def _watch_mount(self, box: Sandbox, commit: str) -> str:
        if self._layout.sandbox_ledger.exists():
            return commit
        source = await to_thread.run_sync(Ledger.load, self._layout.source_ledger)
        stored = source.signatures if source else dict.fromkeys(await self._paths(commit), UNSETTLED)
        watcher = await self._watcher(set(stored))
        watcher.foreign = (await watcher.list_all(box)).keys() - stored.keys()
        return await self._keep(watcher, Ledger(commit, stored))

    async def _take_baseline(self, box: Sandbox) -> str:
        async with (await self._watcher(set())).fetching(
            box, [b".git/index", b".git/info/exclude"]
        ) as copies:
            indexed = await to_thread.run_sync(self._read_git_folder, copies)
        ledger = await self._capture(box, await self._watcher(indexed), None)
        self._manifest = dataclasses.replace(self._manifest, baseline=ledger.commit)
        await to_thread.run_sync(self._layout.write_manifest, self._manifest)
        return await self._keep(await self._watcher(set(ledger.signatures)), ledger)

    async def _catch_up(self, box: Sandbox, commit: str) -> str:
        """Writes only what differs, so that what the image has built stays newer than its sources."""
        paths = await self._paths(commit)
        watcher = await self._watcher(await self._paths(self._manifest.baseline))
        changes = await to_thread.run_sync(
            self._repository.changes, (await self._capture(box, watcher, None)).commit, commit
        )
        await delivery.remove(box, self._spec.workdir, [change.path for change in changes if not change.new])
        written = [change.path for change in changes if change.new]
        await delivery.send_files(box, self._spec.workdir, self._repository, commit, written)
        listing = await watcher.list_all(box)
        signatures = {path: listing.get(path, UNSETTLED) for path in paths}
        return await self._keep(watcher, Ledger(commit, self._settled(signatures, time.monotonic_ns())))

    async def _capture(self, box: Sandbox, watcher: Watcher, ledger: Ledger | None) -> Ledger:
        listing = await watcher.list_work(box)
        listed_at = time.monotonic_ns()
        known = ledger.signatures if ledger else {}
        changed = [path for path, signature in listing.items() if known.get(path) != signature]
        # A file that has outgrown the limit keeps its last stored version.
        held = dict.fromkeys(known.keys() & watcher.skipped, UNSETTLED)
        deleted = known.keys() - listing.keys() - held.keys()
        if ledger and not changed and not deleted:
            return ledger
        async with watcher.fetching(box, changed) as copies:
            vanished = set(changed) - copies.keys()
            commit = await to_thread.run_sync(
                self._repository.commit, ledger.commit if ledger else None, copies, deleted | vanished
            )
        return Ledger(commit, self._settled(listing, listed_at) | held | dict.fromkeys(vanished, UNSETTLED))

    def _settled(self, listing: Listing, listed_at: int) -> dict[bytes, tuple[int, int, int, int]]:
        """Marks the files that could change again within the same tick of the sandbox's clock.

        That clock had reached the newest change time in the listing, so only files with that very time
        are in doubt, and only until the coarsest tick has passed since it was first seen.
        """
        newest = max((signature[3] for signature in listing.values()), default=0)
        if newest != self._newest_change[0]:
            self._newest_change = (newest, listed_at)
        if listed_at - self._newest_change[1] > SETTLED_NS:
            return dict(listing)
        return {path: UNSETTLED if seen[3] == newest else seen for path, seen in listing.items()}

    async def _keep(self, watcher: Watcher, ledger: Ledger) -> str:
        if self._state != (watcher, ledger):
            await to_thread.run_sync(self._save, watcher, ledger)
        return ledger.commit

    def _save(self, watcher: Watcher, ledger: Ledger) -> None:
        if not self._state or self._state[0] is not watcher:
            replace_file(self._layout.foreign, b"".join(path + b"\0" for path in watcher.foreign))
        ledger.save(self._layout.sandbox_ledger)
        if not self._state or self._state[1].commit != ledger.commit:
            replace_file(self._layout.latest, ledger.commit.encode(), durable=True)
        self._state = (watcher, ledger)

    def _load(self) -> tuple[Watcher, Ledger]:
        latest, baseline = read_file(self._layout.latest).decode(), self._manifest.baseline
        if not latest or not baseline:
            raise WorkspaceError("No sandbox has this workspace yet: call `copy_in` or `restore` first.")
        ledger = Ledger.load(self._layout.sandbox_ledger)
        if ledger is None or ledger.commit != latest:
            ledger = Ledger(latest, dict.fromkeys(self._repository.paths(latest), UNSETTLED))
        foreign = set(records(read_file(self._layout.foreign)))
        return Watcher(self._layout, self._manifest, self._repository.paths(baseline), foreign), ledger

    def _read_git_folder(self, copies: Mapping[bytes, bytes]) -> set[bytes]:
        """Learns what the image's own repository tracks and ignores, with no need of git in the image."""
        plain = {path: os.fsdecode(copy) for path, copy in copies.items() if not os.path.islink(copy)}
        if exclude := plain.get(b".git/info/exclude"):
            replace_file(self._layout.excludes, Path(exclude).read_bytes())
        if index := plain.get(b".git/index"):
            git = Git.sealed(self._repository.folder, GIT_INDEX_FILE=index)
            return set(filter(rules.is_storable, records(git.attempt("ls-files", "-z")[1])))
        return set()

    async def _paths(self, commit: str | None) -> set[bytes]:
        return await to_thread.run_sync(self._repository.paths, commit) if commit else set()

    async def _watcher(self, tracked: set[bytes]) -> Watcher:
        return await to_thread.run_sync(Watcher, self._layout, self._manifest, tracked, set[bytes]())

    @contextmanager
    def _explaining(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WorkspaceError(
                f"Could not {action} {self._spec.workdir} in the sandbox: {error}"
            ) from error


async def run_setup(box: Sandbox, workdir: str, command: str | None) -> None:
    if not command:
        return
    done = await box.run(command, cwd=workdir, timeout=SETUP_TIMEOUT, merge_output=True)
    if done.exit_code != 0:
        ending = "timed out" if done.timed_out else f"failed with exit code {done.exit_code}"
        closed = box.spec.network == "none" and not box.spec.allow_hosts
        hint = "\nThe sandbox has no network. If setup needs one, use --allow-host HOST." if closed else ""
        output = done.stdout[-_SHOWN_OUTPUT_BYTES:].decode(errors="replace").strip()
        raise SetupError(f"The setup command {command!r} {ending}:\n{output}{hint}")
