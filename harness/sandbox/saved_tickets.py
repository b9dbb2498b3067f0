"""Keeps tickets where the command line finds them by id. Each is a secret, in a private file."""

from pathlib import Path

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


def read(sandbox_id: str) -> str:
    """The ticket of one of `ids`."""
    return (_folder() / sandbox_id).read_text()


def forget(sandbox_id: str) -> None:
    """Delete a sandbox's ticket, if there is one."""
    (_folder() / sandbox_id).unlink(missing_ok=True)
