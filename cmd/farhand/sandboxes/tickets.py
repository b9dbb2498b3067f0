"""Stores the tickets of sandboxes from `farhand sandbox up`. Each is a secret, kept in a private file."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from farhand.options.ids import by_prefix
from harness.errors import HarnessError
from harness.home import state_folder


def _folder() -> Path:
    folder = state_folder() / "tickets"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def save(sandbox_id: str, ticket: str) -> None:
    """Store a sandbox's ticket under its id."""
    path = _folder() / sandbox_id
    path.touch(0o600)
    path.write_text(ticket)


def ids() -> list[str]:
    """The ids of the sandboxes that have a stored ticket."""
    return sorted(path.name for path in _folder().iterdir())


def complete(incomplete: str) -> list[str]:
    """The ids that begin with `incomplete`, for the shell's completion."""
    with suppress(OSError):
        return [each for each in ids() if each.startswith(incomplete)]
    return []


SandboxId = Annotated[
    str | None, typer.Option(metavar="ID", help="One from `farhand sandbox up`.", autocompletion=complete)
]


def find(prefix: str) -> str:
    """The ticket of the sandbox with this id or unique prefix. Raises HarnessError if there is none."""
    if sandbox_id := by_prefix(prefix, ids(), "sandbox"):
        return (_folder() / sandbox_id).read_text()
    raise HarnessError(
        f"There is no sandbox {prefix!r} from `farhand sandbox up`. See `farhand sandbox list`."
    )


def forget(sandbox_id: str) -> None:
    """Delete a sandbox's ticket, if there is one."""
    (_folder() / sandbox_id).unlink(missing_ok=True)
