"""Delivers the agent's commits to the user's repository, as new branches and tags."""

import os
from typing import Literal, NamedTuple

from harness.workspace.commits.refs import Ref, describe
from harness.workspace.errors import WorkspaceError
from harness.workspace.layout import Layout


class MadeRef(NamedTuple):
    """A branch or tag that was made in one of the user's repositories."""

    name: str
    kind: Literal["branch", "tag"]
    source: str
    """What it was in the sandbox, such as "fix" or "stash@{0}". Empty for uncommitted changes alone."""
    repository: str = ""
    """The folder of the submodule that it was made in, if it is not in the project's own repository."""


class BranchResult(NamedTuple):
    """What `apply_branch` made. With nothing to deliver, it makes nothing."""

    refs: tuple[MadeRef, ...]
    """The one with the name that was asked for comes first."""
    commits: int


def apply_branch(layout: Layout, checkpoint: str, name: str, target: str | os.PathLike[str]) -> BranchResult:
    """Makes the branch `name` in the repository of the folder `target`."""
    raise WorkspaceError("Commits cannot be delivered yet.")


def undelivered(layout: Layout, checkpoint: str) -> list[Ref]:
    """The refs of a checkpoint that no branch has delivered."""
    return describe(layout, layout.repository.details(checkpoint).git)


def files_delivered(layout: Layout, checkpoint: str) -> bool:
    """Whether a branch has delivered the files of a checkpoint."""
    return False
