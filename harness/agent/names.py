"""A session's id, and the names of its folders."""

import hashlib
import os
import posixpath
import re
import secrets
import shlex
from collections.abc import Iterable

from harness.errors import UsageError
from harness.home import state_folder

SESSION_LABEL = "farhand.session"
OWNER_LABEL = "farhand.session.folder"
"""Unlike a session's id, the name of its folder is not shared with a session of another store."""
HOME_LABEL = "farhand.home"
"""Tells this state folder's sandboxes from those of other users of the engine, and of the first release."""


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


def home_label() -> str:
    return hashlib.sha256(os.fsencode(state_folder().resolve())).hexdigest()[:16]


def copy_command(session_id: str, paths: Iterable[str]) -> str:
    """The command that copies the first printable path out of a session's sandbox.

    Its destination has the session's id in front, so that it replaces no file of the user's.
    """
    path = next(filter(str.isprintable, paths), ".").rstrip("/")
    destination = f"./{session_id}-{posixpath.basename(path)}"
    return shlex.join(["farhand", "sandbox", "cp", f"{session_id}:{path}", destination])
