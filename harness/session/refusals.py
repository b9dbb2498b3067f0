"""Builds the errors that every session store raises, so that all use the same messages."""

from harness.errors import UsageError, advice
from harness.session.errors import SessionBusyError, SessionExistsError, SessionNotFoundError
from harness.session.store import Branch


def not_found(session_id: str) -> SessionNotFoundError:
    """The error for an id that the store does not have."""
    lister = advice("list-sessions", "SessionStore.sessions")
    return SessionNotFoundError(f"There is no session {session_id!r}. {lister} lists them.")


def exists(session_id: str) -> SessionExistsError:
    """The error for an id that is taken."""
    return SessionExistsError(f"The session {session_id!r} already exists. Resume it, or pick another name.")


def busy(session_id: str) -> SessionBusyError:
    """The error for a session that already has a writer."""
    send, stop = advice("send", "Agent.send"), advice("stop", "Agent.stop")
    return SessionBusyError(f"The session {session_id!r} is running. {send} talks to it, and {stop} ends it.")


def writer_closed(session_id: str) -> UsageError:
    """The error for a writer that is used after its block."""
    return UsageError(f"This writer of the session {session_id!r} was used after its block ended.")


def bad_branch(branch: Branch, available: int) -> UsageError:
    """The error for a fork that would share more items than its parent has."""
    return UsageError(f"Cannot share {branch.length} items of {branch.parent!r}, which has {available}.")
