"""Lists the branches, tags, stashes and detached heads that hold the agent's commits."""

import os
from collections.abc import Container
from typing import Literal, NamedTuple

from harness.workspace.commits.control import LEFT_HEADS, SYMBOLIC, WORKTREE_HEADS, is_id
from harness.workspace.commits.state import Snapshot, folder_of, load_state
from harness.workspace.store.layout import Layout

Kind = Literal["branch", "tag", "stash", "detached"]

_NOT_WORK = tuple(f"refs/{kind}/" for kind in ("remotes", "tags", "notes", "bisect", "rewritten", "original"))


class Commit(NamedTuple):
    """One commit that the agent made. Its text is untrusted."""

    id: str
    subject: str


class Ref(NamedTuple):
    """A branch, tag, stash or detached head that the agent made or moved. Its text is untrusted."""

    name: str
    """Such as "fix", "v1.0", "stash@{0}" or "HEAD"."""
    kind: Kind
    commits: tuple[Commit, ...]
    """Those that it holds and the user's repository did not, newest first."""
    is_current: bool = False
    """Whether the sandbox has it checked out."""
    repository: str = ""
    """The folder of the nested repository that it is in, if it is not in the project's own."""


def describe(layout: Layout, state: str | None, without: Container[bytes] = ()) -> list[Ref]:
    """The refs that hold the agent's commits in a stored state, less those with one of these receipts."""
    refs = []
    for key, snapshot in load_state(layout, state).repositories.items():
        refs += [tip.describe(key, snapshot) for tip in tips_of(snapshot) if tip.receipt not in without]
    return refs


class Tip(NamedTuple):
    """A ref of the agent's in one repository, by its exact name."""

    name: str
    kind: Kind
    id: str
    is_current: bool = False

    @property
    def receipt(self) -> bytes:
        """What is recorded once it has been delivered."""
        return os.fsencode(f"tag {self.name} {self.id}" if self.kind == "tag" else self.id)

    def describe(self, key: str, snapshot: Snapshot) -> Ref:
        """The public form of this ref. `key` is the path of the repository's `.git`."""
        if self.kind == "stash":  # Its other parents are parts of the stash, not commits of their own.
            ids = [*snapshot.new_commits(*snapshot.commits[self.id].parents[:1]), self.id]
        else:
            ids = snapshot.new_commits(self.id)
        commits = tuple(Commit(name, snapshot.commits[name].subject) for name in reversed(ids))
        return Ref(self.name, self.kind, commits, self.is_current, folder_of(key).rstrip("/"))


def tips_of(snapshot: Snapshot) -> list[Tip]:
    """The refs that hold the agent's commits, and the tags that it put on earlier ones."""
    tips, others = [], [Tip("HEAD", "detached", snapshot.head, True)]
    for name, value in snapshot.refs.items():
        if not value or not is_id(value):
            continue
        is_new = snapshot.peel(value) in snapshot.commits
        if name.startswith("refs/heads/") and is_new:
            is_current = snapshot.head == SYMBOLIC + name
            tips.append(Tip(name.removeprefix("refs/heads/"), "branch", value, is_current))
        elif name.startswith("refs/tags/") and (is_new or snapshot.origin):
            tips.append(Tip(name.removeprefix("refs/tags/"), "tag", value))
        elif name.startswith(WORKTREE_HEADS):
            others.append(Tip(f"worktrees/{name.removeprefix(WORKTREE_HEADS)}/HEAD", "detached", value))
        elif name.startswith(LEFT_HEADS):
            others.append(Tip(name.removeprefix(LEFT_HEADS), "detached", value))
        elif is_new and not name.startswith(_NOT_WORK):
            others.append(Tip(name, "branch", value))
    held = set(snapshot.new_commits(*(tip.id for tip in tips if tip.kind == "branch")))
    for tip in others:
        if tip.id in snapshot.commits and tip.id not in held:
            tips.append(tip)
            held.update(snapshot.new_commits(tip.id))
    tips += [Tip(name, "stash", commit) for name, commit in snapshot.new_stashes.items()]
    return sorted(tips, key=lambda tip: not tip.is_current)
