"""Takes snapshots of one git repository in a sandbox, and restores them."""

import dataclasses
import os
import stat
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Set
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from pathlib import Path
from typing import TypeVar

from harness.concurrency import finish_in_thread, in_thread
from harness.workspace.commits import control, index
from harness.workspace.commits.control import Control
from harness.workspace.commits.export import AGENT_SETTINGS
from harness.workspace.commits.fetcher import ObjectFetcher
from harness.workspace.commits.git_dir import SandboxGitDir, UnreadableError
from harness.workspace.commits.object_store import ObjectStore, format_config, temporary_store
from harness.workspace.commits.origin import EXPORT_ID, Origin, write_files
from harness.workspace.commits.quarantine import Quarantine, Roots
from harness.workspace.commits.state import Attachments, Snapshot, all_refs, folder_of
from harness.workspace.errors import GitError
from harness.workspace.select import rules
from harness.workspace.store.layout import Layout
from harness.workspace.store.objects import GITLINK
from harness.workspace.store.repository import link_tree
from harness.workspace.store.signatures import Listing, RacyTimestamps, Signature, differences

T = TypeVar("T")

MAX_CHANGED_REFS = 5_000
_ATTEMPTS = 3
_BEST_EFFORT = "operation "


class Snapshotter:
    """Snapshots the repository whose `.git` is at `key`, rereading only the files that have changed."""

    def __init__(self, layout: Layout, origins: Mapping[str, Origin], key: str) -> None:
        self._layout = layout
        self._origins = origins
        self._key = key
        self._racy = RacyTimestamps()
        self._signatures: dict[bytes, Signature] = {}
        self._files: dict[str, bytes] = {}
        self._read: tuple[dict[str, bytes], Snapshot] | None = None
        """The files that the last snapshot was made from, and that snapshot."""
        self._objects: Mapping[str, Signature] | None = None
        """The listing of objects that the snapshot under way has needed, if any."""
        self._faulty_objects: Mapping[str, Signature] | None = None
        self._origin_index: tuple[str | None, bytes] | None = None
        self._unchanged: Snapshot | None = None
        self._in_image: set[str] = set()
        self._staged: list[index.IndexEntry] = []
        """The entries of the index that its origin did not have."""
        self.tracked: Set[bytes] = frozenset()
        """The files among them, by their paths from the workdir."""
        self.submodules: Set[str] = frozenset()
        """The `.git` of each submodule among them."""

    async def capture(
        self, remote: SandboxGitDir, before: Snapshot | None, new: Attachments
    ) -> Snapshot | None:
        """The repository's snapshot, or None if it has gone. Raises UnreadableError.

        A snapshot counts only if the refs and the index were the same before and after it was taken.
        """
        for _ in range(_ATTEMPTS):
            if (listing := await self._refresh(remote)) is None:
                self._note_staged([])
                return None
            if self._read and self._read[0] == self._files and self._read[1] == (before or self._start()):
                objects = self._faulty_objects
                if objects is None or objects == await remote.list_objects():
                    return self._read[1]
            snapshot = await self._take(remote, before, new)
            if listing == await remote.list_control():
                self._faulty_objects = self._objects if snapshot.unstored else None
                self._read = dict(self._files), snapshot
                return snapshot
        raise UnreadableError("It kept changing while it was read.")

    async def restore(self, remote: SandboxGitDir, wanted: Snapshot, stored: Attachments) -> None:
        """Makes the repository that of a snapshot. One that is so already keeps its reflogs and settings."""
        origin = self._origins.get(wanted.origin or "") or Origin(self._layout, None)
        try:
            if wanted == Snapshot.unchanged(origin) and await self.is_fresh_copy(remote, origin):
                return
            listing = await self._refresh(remote)
            if listing is not None and await finish_in_thread(self._matches_snapshot, wanted):
                return
        except (UnreadableError, OSError):
            listing = None
        if listing is None and origin.is_images and not wanted.packs:
            return  # The host has nothing to make it from.
        is_new = listing is None or not await remote.is_folder() or self._origin().key != origin.key
        present = None if is_new else set(await remote.list_objects())
        async with _entered(temporary_store(self._layout.folder, wanted.id_length, origin.objects)) as store:
            source = await finish_in_thread(self._build, store, origin, wanted, stored, present)
            stale = ("refs", "rebase-merge", "rebase-apply", "sequencer", "index.lock", "HEAD.lock")
            names = [name for name in self._files if control.is_control_file(name)]
            await remote.write(source, remove=[""] if is_new else [*names, *stale])
        self._signatures, self._files, self._read = {}, {}, None

    def is_unchanged(self, snapshot: Snapshot) -> bool:
        """Whether the latest snapshot is that of the repository as it began, and where it began."""
        return snapshot.origin == self._key and snapshot == self._start()

    async def holds_work(self, remote: SandboxGitDir) -> bool:
        """Whether the sandbox has the repository, and not as it began."""
        try:
            listing = await self._refresh(remote)
        except (UnreadableError, OSError):
            return True
        return listing is not None and not await finish_in_thread(self._matches_snapshot, self._start())

    async def is_fresh_copy(self, remote: SandboxGitDir, origin: Origin | None) -> bool:
        """Whether the repository is an export, as it was uploaded. If so, the next capture reads nothing."""
        self._signatures, self._files = {}, {}
        if not origin or not origin.is_exported:
            return False
        listing = await remote.list_control()
        if listing is None or not _is_as_uploaded(listing, origin):
            return False
        self._signatures = self._racy.settle(listing, time.monotonic_ns())
        self._files = await in_thread(lambda: {name: origin.read(name) for name in _names(listing)})
        self._read = dict(self._files), Snapshot.unchanged(origin)
        self._note_staged([])
        return True

    async def _refresh(self, remote: SandboxGitDir) -> Listing | None:
        """Brings the copies of the control files up to date."""
        if (listing := await remote.list_control()) is None:
            return None
        listed_at = time.monotonic_ns()
        changed, deleted = differences(self._signatures, listing)
        if changed or deleted:
            stale = set(_names(changed | deleted))
            kept = {name: content for name, content in self._files.items() if name not in stale}
            self._files = kept | await remote.read(_names(changed))
            self._signatures = self._racy.settle(listing, listed_at)
        return listing

    def _origin(self) -> Origin:
        """A repository that was moved is known by its export's id."""
        own = self._origins.get(self._key)
        if mark := self._files.get(EXPORT_ID):
            candidates = [own, *self._origins.values()] if own else self._origins.values()
            own = next((each for each in candidates if each.read(EXPORT_ID) == mark), own)
        return own or Origin(self._layout, None)

    def _start(self) -> Snapshot:
        origin = self._origin()
        if not self._unchanged or self._unchanged.origin != origin.key:
            self._unchanged = Snapshot.unchanged(origin)
        return self._unchanged

    def _matches_snapshot(self, wanted: Snapshot) -> bool:
        if self._read and self._read == (self._files, wanted):
            return True
        found, origin = control.parse(self._files), self._origin()
        changes = self._index_changes(origin, wanted.id_length)
        files = {name: Attachments.name_for(text) for name, text in found.files.items()}
        staged = Attachments.name_for(changes) if changes else None
        actual = origin.key, found.head, found.refs, found.stashes, files, staged
        refs = all_refs(origin, wanted.refs)
        expected = wanted.origin, wanted.head, refs, wanted.stashes, wanted.files, wanted.index
        return changes is not None and actual == expected

    def _index_changes(self, origin: Origin, id_length: int) -> bytes | None:
        """How the index differs from its origin's, or None if it is damaged."""
        files = {name: content for name, content in self._files.items() if control.is_index_file(name)}
        with temporary_store(self._layout.folder, id_length, origin.objects) as store:
            try:
                if not self._origin_index or self._origin_index[0] != origin.key:
                    self._origin_index = origin.key, index.list_index(store, origin.index_files)
                changes = index.difference(self._origin_index[1], index.list_index(store, files), id_length)
            except GitError:
                return None
        staged = list(index.entries(changes))
        self._note_staged([entry for entry in staged if rules.is_storable(entry.path)])
        return changes if len(staged) == len(self._staged) else None

    def _note_staged(self, entries: list[index.IndexEntry]) -> None:
        start = os.fsencode(folder_of(self._key))
        self._staged = entries
        # No ignore rule can keep a virtual environment of any name from `git add -A`.
        parts = (each.path.rpartition(b"/") for each in entries)
        swept = tuple(folder + b"/" for folder, _, name in parts if folder and name in rules.MARKERS)
        files = (each.path for each in entries if each.mode != GITLINK)
        # What a clone tracks, as in an ignored build folder, is not thereby part of the project.
        is_projects = self._key == ".git" or self._key in self._origins
        self.tracked = {start + path for path in files if is_projects and not path.startswith(swept)}
        links = (each.path for each in entries if each.mode == GITLINK)
        self.submodules = {os.fsdecode(start + path) + "/.git" for path in links}

    async def _take(self, remote: SandboxGitDir, before: Snapshot | None, new: Attachments) -> Snapshot:
        """Makes a snapshot of the control files."""
        origin, found = self._origin(), await in_thread(control.parse, self._files)
        if before is None or not before.head or before.origin != origin.key:
            before = Snapshot.unchanged(origin)
        if not before.packs and not origin.tips:
            before = dataclasses.replace(before, id_length=_id_length(found, self._files, before.id_length))
        changes = await finish_in_thread(self._index_changes, origin, before.id_length)
        roots = _roots(found, origin, before)
        if changes and Attachments.name_for(changes) != before.index:
            roots["index"] = {entry.blob for entry in self._staged if entry.mode != GITLINK}
        refused = {name for name, ids in roots.items() if any(len(each) != before.id_length for each in ids)}
        refused |= set(sorted(name for name in roots if name.startswith("refs/"))[MAX_CHANGED_REFS:])
        refused |= {name for name in roots if name.startswith("refs/replace/")}
        roots = {name: ids for name, ids in roots.items() if ids and name not in refused}
        self._objects = None
        if roots:
            before, faulty = await self._store_objects(remote, before, found, roots, new)
            refused |= faulty
        if not found.head and not before.head:
            raise UnreadableError("It has no head.")
        refused |= {"index"} if changes is None else set()
        worktrees = control.worktrees_in(self._layout.manifest.spec.workdir, self._files)
        before = dataclasses.replace(before, worktrees=sorted({*before.worktrees, *worktrees}))
        return await finish_in_thread(self._snapshot, found, changes, refused, before, new)

    async def _store_objects(
        self, remote: SandboxGitDir, before: Snapshot, found: Control, roots: Roots, new: Attachments
    ) -> tuple[Snapshot, set[str]]:
        """Adds a pack to a snapshot. Also gives the roots that are unsound."""
        origin = self._origin()
        if origin.is_images and not self._in_image:
            loose = (name.replace("/", "") for name in origin.object_files if not name.startswith("pack/"))
            indexed = index.entries(self._origin_index[1]) if self._origin_index else ()
            self._in_image.update(origin.tips, loose, (entry.blob for entry in indexed))
        blobs = roots.get("index", set())
        tips = {each for name, ids in roots.items() if name != "index" for each in ids}
        folder, length = self._layout.folder, before.id_length
        async with (
            _entered(temporary_store(folder, length, origin.objects)) as stored,
            _entered(temporary_store(folder, length)) as incoming,
        ):
            await finish_in_thread(new.copy_packs, before.packs, stored.packs)
            fetcher = ObjectFetcher(remote, origin, stored, self._in_image)
            if await in_thread(fetcher.known, tips | blobs) == tips | blobs:
                return before, await in_thread(_not_commits, roots, before, stored)
            shallow = set(os.fsdecode(found.files.get("shallow", b"")).split())
            quarantine = Quarantine(incoming, fetcher.known, shallow)
            await fetcher.gather(quarantine, tips, blobs)
            pack, refused = await finish_in_thread(quarantine.pack, roots, is_partial=fetcher.is_partial)
            packs = [*before.packs, new.add_pack(pack)] if pack else before.packs
            commits, tags = before.commits | quarantine.commits, before.tags | quarantine.tags
            after = dataclasses.replace(before, packs=packs, commits=commits, tags=tags)
            sound = {name: ids for name, ids in roots.items() if name not in refused}
            refused |= await in_thread(_not_commits, sound, after, stored, incoming)
        if origin.key is None and self._key != ".git":
            for name in await in_thread(self._cloned, after, found, shallow):
                del commits[name]
        self._objects = fetcher.listing
        return after, refused

    def _snapshot(
        self, found: Control, changes: bytes | None, refused: set[str], before: Snapshot, new: Attachments
    ) -> Snapshot:
        """Puts a snapshot together. What was refused stays as it was before."""
        origin = self._origin()
        unstored = {name for name in (*refused, *found.unusable) if not name.startswith(_BEST_EFFORT)}
        unstored |= set() if found.head else {"HEAD"}
        refs = {name: value for name, value in found.refs.items() if name not in unstored}
        refs |= {name: value for name, value in all_refs(origin, before.refs).items() if name in unstored}
        head = before.head if "HEAD" in unstored else found.head
        if not head:
            raise UnreadableError("Its head cannot be stored.")
        stashes = [line for line in found.stashes if _stash_path(line) not in unstored]
        named = {f"stash@{{{n}}}": control.stash_id(line) for n, line in enumerate(reversed(stashes))}
        for name, text in found.files.items():
            if name.lower().endswith("autostash"):
                named["autostash"] = os.fsdecode(text).strip()
        differing = {name for name, _ in refs.items() ^ origin.control.refs.items()}
        attached = {*before.files.values(), before.index}

        def attach(content: bytes) -> str:
            return name if (name := Attachments.name_for(content)) in attached else new.add(content)

        return dataclasses.replace(
            before,
            head=head,
            head_commit=control.resolve(head, refs),
            refs={name: refs.get(name) for name in sorted(differing)},
            stashes=stashes,
            new_stashes={name: commit for name, commit in named.items() if commit in before.commits},
            files={name: attach(content) for name, content in sorted(found.files.items())},
            index=before.index if "index" in unstored else attach(changes) if changes else None,
            unstored=sorted(unstored)[:100],
        )

    def _cloned(self, snapshot: Snapshot, found: Control, shallow: set[str]) -> list[str]:
        """The commits that a clone brought with it, and that are therefore not the agent's.

        No remote branch need lead to them, as in the clone of one tag. Such a commit is known by its age.
        """
        tips = [*shallow, *control.remote_tips(found.refs)]
        if tips and (baseline := self._layout.manifest.baseline):
            began = self._layout.repository.time_of(baseline)
            tips += [name for name, note in snapshot.commits.items() if note.time < began]
        return snapshot.new_commits(*tips)

    def _build(
        self, store: ObjectStore, origin: Origin, wanted: Snapshot, stored: Attachments, has: set[str] | None
    ) -> Path:
        """Makes a folder with all that the sandbox's repository needs to be that of a snapshot.

        `has` are the files in its `objects`, or None if it is made anew.
        """
        source, is_new, present = store.folder / "restored", has is None, has or set()
        if origin.is_exported and (is_new or not origin.object_files <= present):
            link_tree(origin.folder / "objects", source / "objects")
        lacking = [name for name in wanted.packs if f"pack/{name}.idx" not in present]
        stored.copy_packs(lacking, source / "objects/pack")
        refs = all_refs(origin, wanted.refs)
        if not is_new:  # The sandbox has the only copy of these.
            refs |= {k: v for k, v in control.parse(self._files).refs.items() if k in wanted.unstored}
        # What the origin had is in no attachment.
        original = {Attachments.name_for(content): content for content in origin.control.files.values()}
        operation = {k: original[v] if v in original else stored.read(v) for k, v in wanted.files.items()}
        files = origin.index_files
        if wanted.index:
            files = {"index": index.rebuild(store, files, stored.read(wanted.index))}
        if is_new and origin.is_exported:
            link_tree(origin.folder / "info", source / "info")
            files["config"] = origin.read("config")
        elif is_new:
            files["config"] = (format_config(wanted.id_length) + AGENT_SETTINGS).encode()
        for name in ("refs/heads", "refs/tags"):
            (source / name).mkdir(parents=True)
        write_files(source, files | control.render(Control(wanted.head, refs, wanted.stashes, operation)))
        return source


@asynccontextmanager
async def _entered(manager: AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enters and leaves a context that blocks."""
    stack = ExitStack()
    try:
        yield await finish_in_thread(stack.enter_context, manager)
    finally:
        await finish_in_thread(stack.close)


def _names(paths: Iterable[bytes]) -> list[str]:
    return list(map(os.fsdecode, paths))


def _is_as_uploaded(listing: Listing, origin: Origin) -> bool:
    """Whether each control file has the size and the time, in whole seconds, that an upload gives it."""
    if set(_names(listing)) != {*origin.names, EXPORT_ID}:
        return False
    statuses = ((each, (origin.folder / os.fsdecode(path)).stat()) for path, each in listing.items())
    return all(
        stat.S_ISREG(mode) and (size, time) == (status.st_size, status.st_mtime_ns // 10**9 * 10**9)
        for (mode, size, time, _), status in statuses
    )


def _id_length(found: Control, files: Mapping[str, bytes], default: int) -> int:
    """Of a repository that had no commit. An index ends with a checksum of the same kind as the ids."""
    ids = [value for value in (found.head, *found.refs.values()) if control.is_id(value)]
    return len(found.head_commit or ids[0]) if ids else index.id_length(files.get("index", b"")) or default


def _roots(found: Control, origin: Origin, before: Snapshot) -> dict[str, set[str]]:
    """The objects that each changed ref, stash and operation file names, by its path from `.git`."""
    stored = all_refs(origin, before.refs)
    named = {name: value for name, value in found.refs.items() if value != stored.get(name)}
    named |= {"HEAD": found.head} if found.head != before.head else {}
    named |= {_stash_path(s): control.stash_id(s) for s in found.stashes if s not in before.stashes}
    files = ((name, text) for name, text in found.files.items() if name != "shallow")
    changed = {name: text for name, text in files if Attachments.name_for(text) != before.files.get(name)}
    named |= {_BEST_EFFORT + each: each for each in sorted(control.ids_in(changed))[:MAX_CHANGED_REFS]}
    return {name: {value} if control.is_id(value) else set() for name, value in named.items()}


def _not_commits(roots: Roots, snapshot: Snapshot, *stores: ObjectStore) -> set[str]:
    """The tags among `roots` that are on a blob or a tree, and that no branch could therefore deliver."""
    tags = {name: snapshot.peel(*ids) for name, ids in roots.items() if name.startswith("refs/tags/")}
    headers = (each for store in stores for each in store.headers(set(tags.values())).items())
    files = {target for target, header in headers if header.kind in ("blob", "tree")}
    return {name for name, target in tags.items() if target in files}


def _stash_path(line: str) -> str:
    return f"refs/stash ({control.stash_id(line)[:12]})"
