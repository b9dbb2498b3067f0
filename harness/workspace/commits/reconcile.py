"""Corrects the sandbox's files for what its git did to them, or says why they cannot be applied.

A stash or a checkout takes the user's uncommitted work out of the sandbox's tree, and a checkout puts a
filtered file's stored form, such as an LFS pointer, in its place. Neither is a change to deliver.
"""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from harness.workspace.apply.folder import ClashError, Version
from harness.workspace.apply.merge import TextClashError, merge
from harness.workspace.commits import hazards
from harness.workspace.commits.edits import load_version, share_held
from harness.workspace.commits.objects import ObjectStore
from harness.workspace.commits.origin import FILTERED, Origin
from harness.workspace.commits.refs import tips_of
from harness.workspace.commits.state import Snapshot, State, folder_of, load_state, opened
from harness.workspace.errors import GitError
from harness.workspace.git import records
from harness.workspace.store.layout import Layout
from harness.workspace.store.repository import Entry

_CLASH = (
    "your uncommitted version is in a stash or on a branch of the sandbox, and the agent's clashes with it"
)


def obstacles(layout: Layout, checkpoint: str) -> dict[str, str]:
    """The changed files of a checkpoint that must not be applied as they are, each with the reason."""
    details = layout.repository.details(checkpoint)
    state = load_state(layout, details.git)
    clashes = Reconciler(layout).corrections(details.files or checkpoint, details.git, state)[1]
    found = dict.fromkeys(clashes, _CLASH) | hazards.find(layout, checkpoint, state)
    return {os.fsdecode(path): reason for path, reason in found.items()}


class Reconciler:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._repository = layout.repository
        self._parked: tuple[str | None, dict[bytes, Version | None]] = None, {}

    def deliverable(self, files: str, state_id: str | None, state: State) -> str:
        """A commit of the files to deliver. It is `files` if none needs correcting."""
        entries = self.corrections(files, state_id, state)[0]
        return self._repository.commit_entries(files, entries) if entries else files

    def corrections(
        self, files: str, state_id: str | None, state: State
    ) -> tuple[dict[bytes, Entry | None], list[bytes]]:
        """The entries to deliver in place of those in `files`, and the paths that could not be merged."""
        if self._parked[0] != state_id:
            self._parked = state_id, dict(self._find_parked(state_id, state))
        parked = self._parked[1]
        if not (parked or self._stored_forms) or not (baseline := self._layout.read_manifest().baseline):
            return {}, []
        entries: dict[bytes, Entry | None] = {}
        clashes = []
        with self._repository.reading() as blobs:
            for path, users, agents in self._repository.changes(baseline, files):
                if agents and (real := self._stored_forms.get(agents.blob)):
                    is_own = users and self._forms.get(path) == agents.blob
                    entries[path] = users if is_own else Entry(agents.mode, real.blob)
                elif path in parked:
                    ours, theirs = load_version(blobs, users), load_version(blobs, agents)
                    merged, is_clean = _with_users_edit(parked[path], ours, theirs)
                    clashes += [] if is_clean else [path]
                    if merged != theirs:
                        entries[path] = users if merged == ours else self._store(merged)
        return entries, clashes

    @cached_property
    def _baseline(self) -> dict[bytes, Entry]:
        baseline = self._layout.read_manifest().baseline
        return self._repository.entries(baseline) if baseline else {}

    @cached_property
    def _forms(self) -> dict[bytes, bytes]:
        """The id of each filtered file's stored form, by path."""
        forms = {}
        for key in self._layout.read_manifest().git_folders:
            for blob, _, path in (
                each.partition(b" ") for each in records(Origin(self._layout, key).read(FILTERED))
            ):
                forms[os.fsencode(folder_of(key)) + path] = blob
        return forms

    @cached_property
    def _stored_forms(self) -> dict[bytes, Entry]:
        """The real file that was copied in for each stored form."""
        real = ((blob, self._baseline.get(path)) for path, blob in self._forms.items())
        return {blob: entry for blob, entry in real if entry and entry.blob != blob}

    def _find_parked(self, state_id: str | None, state: State) -> Iterator[tuple[bytes, Version | None]]:
        """Each uncommitted file of the user's that a stash or a branch has taken, as their head had it."""
        for key, snapshot in state.repositories.items():
            origin, checked_out = (
                Origin(self._layout, snapshot.origin),
                snapshot.new_commits(snapshot.head_commit),
            )
            aside = {snapshot.peel(tip.id) for tip in tips_of(snapshot)} & snapshot.commits.keys() - {
                *checked_out
            }
            if not aside or snapshot.origin != key or origin.is_images:
                continue
            start = os.fsencode(folder_of(key))
            with opened(self._layout, state_id, snapshot) as store, self._repository.reading() as blobs:
                committed = store.tree_of(origin.control.head_commit)
                for path in self._taken(store, snapshot, committed, aside, start):
                    with suppress(GitError):  # A partial clone may lack it.
                        entry, users = (
                            store.entry(committed, path),
                            load_version(blobs, self._baseline.get(start + path)),
                        )
                        before = _as_checked_out(store.version(entry), users)
                        if (before and before.content) != (users and users.content):
                            yield start + path, before

    def _taken(
        self, store: ObjectStore, snapshot: Snapshot, committed: str, aside: set[str], start: bytes
    ) -> set[bytes]:
        """Where these commits differ from the user's head, and where their new files may have come from."""
        taken: dict[bytes, Entry | None] = {}
        for commit in aside:
            with suppress(GitError):
                taken |= {path: new for path, _, new in store.changes(committed, store.tree_of(commit))}
                if commit in snapshot.new_stashes.values():
                    for untracked in snapshot.commits[commit].parents[2:3]:
                        taken |= store.files(store.tree_of(untracked))
        added = {path: entry for path, entry in taken.items() if entry and start + path not in self._baseline}
        marks = {*map(os.path.basename, added), *(entry.blob for entry in added.values())}
        moved = (
            p for p, entry in self._baseline.items() if entry.blob in marks or os.path.basename(p) in marks
        )
        paths = {*taken, *(path.removeprefix(start) for path in moved if path.startswith(start))}
        return {path for path in paths if start + path not in self._forms}

    def _store(self, version: Version | None) -> Entry | None:
        if version is None:
            return None
        return Entry(
            version.mode, self._repository.git("hash-object", "-w", "--stdin", stdin=version.content).strip()
        )


def _as_checked_out(committed: Version | None, users: Version | None) -> Version | None:
    """A committed file, with the line endings that it has in the user's folder."""
    if committed and users and b"\r\n" in users.content and not re.search(rb"[\r\0]", committed.content):
        return Version(committed.mode, committed.content.replace(b"\n", b"\r\n"))
    return committed


def _with_users_edit(
    before: Version | None, users: Version | None, agents: Version | None
) -> tuple[Version | None, bool]:
    """The agent's version with the user's edit in it, and whether the two agree."""
    if (held := share_held(before, users, agents)) == 1:
        return agents, True
    try:
        return merge(before, users, agents), True
    except ClashError as clash:
        if held >= 0.5:  # The agent has the edit back, and has worked on it.
            return agents, True
        return clash.marked if isinstance(clash, TextClashError) else agents, False
