"""Names the agent's commits."""

from typing import Literal, NamedTuple

from harness.workspace.layout import Layout


class Commit(NamedTuple):
    """One commit that the agent made. Its text is untrusted."""

    id: str
    subject: str


class Ref(NamedTuple):
    """A branch, tag, stash or detached head that the agent made or moved. Its text is untrusted."""

    name: str
    """Such as "fix", "v1.0", "stash@{0}" or "HEAD"."""
    kind: Literal["branch", "tag", "stash", "detached"]
    commits: tuple[Commit, ...]
    """Those that it holds and the user's repository did not, newest first."""
    is_current: bool = False
    """Whether the sandbox has it checked out."""
    repository: str = ""
    """The folder of the nested repository that it is in, if it is not in the project's own."""


def describe(layout: Layout, state: str | None) -> list[Ref]:
    """The refs that hold the agent's commits in a stored state."""
    return []
