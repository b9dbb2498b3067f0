"""The project's files: copied into a sandbox, checkpointed on the host, and merged back."""

from harness.workspace.apply.applier import Applied
from harness.workspace.apply.undo import Spared, Undone, undo_apply, undoable_sessions
from harness.workspace.commits.branch import BranchResult, MadeRef
from harness.workspace.commits.refs import Commit, Ref
from harness.workspace.errors import ConflictError, GitError, NothingToUndoError, SetupError, WorkspaceError
from harness.workspace.select.survey import LeftOut, Survey, survey
from harness.workspace.spec import WorkspaceSpec
from harness.workspace.store.details import LeftBehind
from harness.workspace.store.repository import FileChange
from harness.workspace.workspace import Workspace

__all__ = [
    "Applied",
    "BranchResult",
    "Commit",
    "ConflictError",
    "FileChange",
    "GitError",
    "LeftBehind",
    "LeftOut",
    "MadeRef",
    "NothingToUndoError",
    "Ref",
    "SetupError",
    "Spared",
    "Survey",
    "Undone",
    "Workspace",
    "WorkspaceError",
    "WorkspaceSpec",
    "survey",
    "undo_apply",
    "undoable_sessions",
]
