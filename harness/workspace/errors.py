"""The exceptions that a workspace raises."""

from collections.abc import Mapping

from harness.errors import HarnessError


class WorkspaceError(HarnessError):
    """Files could not be copied, checkpointed or applied."""


class GitError(WorkspaceError):
    """The host's git is missing, too old, or failed."""


class ConflictError(WorkspaceError):
    """The agent's changes do not fit the folder as it is now. Nothing was changed."""

    retry_safe = True

    def __init__(
        self, conflicts: Mapping[str, str], advice: str = "Undo or move your side, and apply again."
    ) -> None:
        self.conflicts = dict(sorted(conflicts.items()))
        """The reason for each path."""
        lines = "".join(f"\n  {path!r}: {reason}" for path, reason in self.conflicts.items())
        super().__init__(f"Nothing was applied, because of conflicts:{lines}\n{advice}")


class NothingToUndoError(WorkspaceError):
    """No apply is left to take back."""

    retry_safe = True


class SetupError(WorkspaceError):
    """The setup command failed. Nothing was cached."""
