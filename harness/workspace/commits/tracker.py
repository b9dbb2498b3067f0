"""Saves the state of a sandbox's repositories, and puts it back in another sandbox."""

from collections.abc import Collection, Set
from typing import NamedTuple

from harness.sandbox import Sandbox
from harness.workspace.details import LeftBehind
from harness.workspace.layout import Layout, Manifest


class Captured(NamedTuple):
    """What one look at the sandbox's repositories found."""

    state: str | None
    """A commit in the checkpoints' repository. None while the agent has changed nothing."""
    tracked: Set[bytes] = frozenset()
    """Paths from the workdir that the sandbox's git tracks. It may leave out those that were copied in."""
    left_behind: tuple[LeftBehind, ...] = ()
    """What could not be stored."""


class GitTracker:
    """Follows the repositories in one sandbox's workdir."""

    def __init__(self, layout: Layout, manifest: Manifest) -> None:
        self._layout = layout
        self._manifest = manifest

    async def restore(self, box: Sandbox, state: str | None) -> None:
        """Makes the sandbox's repositories those of a stored state. Called at the end of every fill."""

    async def capture(self, box: Sandbox, previous: str | None) -> Captured:
        """Stores what has changed since `previous`, and gives that id again if nothing has."""
        return Captured(previous)

    async def adopt(self, folders: Collection[bytes]) -> bool:
        """Learns where the workdir has a `.git` folder. Returns whether `capture` must be called again."""
        return False

    def deliverable(self, files: str, state: str | None) -> str:
        """A commit of the files to deliver, given those of the sandbox. It blocks. Usually it is `files`."""
        return files
