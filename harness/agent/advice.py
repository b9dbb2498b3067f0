"""Commands that messages suggest."""

import posixpath
import shlex
from collections.abc import Iterable


def copy_command(session_id: str, paths: Iterable[str]) -> str:
    """The command that copies the first printable path out of a session's sandbox.

    Its destination has the session's id in front, so that it replaces no file of the user's.
    """
    path = next(filter(str.isprintable, paths), ".").rstrip("/")
    destination = f"./{session_id}-{posixpath.basename(path)}"
    return shlex.join(["farhand", "sandbox", "cp", f"{session_id}:{path}", destination])
