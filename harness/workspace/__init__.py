"""The project's files: copied into a sandbox, checkpointed on the host, and merged back."""

from harness.workspace.commits.refs import Commit, Ref
from harness.workspace.details import LeftBehind
from harness.workspace.errors import ConflictError, GitError, SetupError, WorkspaceError
from harness.workspace.repository import FileChange
from harness.workspace.spec import WorkspaceSpec
from harness.workspace.survey import LeftOut, Survey, survey
from harness.workspace.workspace import Workspace

__all__ = [
    "Commit",
    "ConflictError",
    "FileChange",
    "GitError",
    "LeftBehind",
    "LeftOut",
    "Ref",
    "SetupError",
    "Survey",
    "Workspace",
    "WorkspaceError",
    "WorkspaceSpec",
    "survey",
]
