"""A session's id, and the names of its folders."""

import dataclasses
import re
import secrets

from harness.errors import UsageError
from harness.home import session_folder
from harness.workspace import WorkspaceSpec


def new_session_id(chosen: str | None) -> str:
    if chosen is None:
        return secrets.token_hex(4)
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", chosen):
        raise UsageError(
            f"{chosen!r} cannot name a session. Use up to 128 letters, digits, '.', '_' and '-', "
            "and begin with a letter or a digit."
        )
    return chosen


def new_folder_name(session_id: str) -> str:
    # Two stores may each have a session of this id.
    return f"{session_id}-{secrets.token_hex(4)}"


def placed(workspace: WorkspaceSpec, engine: str, folder_name: str) -> WorkspaceSpec:
    """With no container, /workspace would be the host's own, so a copy gets a private folder instead."""
    if engine != "host" or workspace.mode == "no-copy":
        return workspace
    if workspace.mode == "mount":
        raise UsageError(
            "The host engine mounts nothing. To work in the folder itself, use --no-copy --workdir."
        )
    return dataclasses.replace(workspace, workdir=str(session_folder(folder_name) / "files"))
