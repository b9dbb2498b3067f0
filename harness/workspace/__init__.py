"""The project's files: copied into a sandbox, checkpointed on the host, and merged back."""

from harness.workspace.errors import ConflictError, GitError, SetupError, WorkspaceError
from harness.workspace.repository import FileChange
from harness.workspace.spec import WorkspaceSpec
from harness.workspace.survey import LeftOut, Survey, survey
from harness.workspace.workspace import Workspace

__all__ = [
    "ConflictError",
    "FileChange",
    "GitError",
    "LeftOut",
    "SetupError",
    "Survey",
    "Workspace",
    "WorkspaceError",
    "WorkspaceSpec",
    "survey",
]
