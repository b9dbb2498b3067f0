"""The words in which any store refuses a request."""

from harness.errors import UsageError, advice
from harness.session.errors import SessionBusyError, SessionExistsError, SessionNotFoundError
from harness.session.store import Branch


def not_found(session_id: str) -> SessionNotFoundError:
    lister = advice("list-sessions", "SessionStore.sessions")
    return SessionNotFoundError(f"There is no session {session_id!r}. {lister} lists them.")


def exists(session_id: str) -> SessionExistsError:
    return SessionExistsError(f"The session {session_id!r} already exists. Resume it, or pick another name.")


def busy(session_id: str) -> SessionBusyError:
    send, stop = advice("send", "Agent.send"), advice("stop", "Agent.stop")
    return SessionBusyError(f"The session {session_id!r} is running. {send} talks to it, and {stop} ends it.")


def writer_closed(session_id: str) -> UsageError:
    return UsageError(f"This writer of the session {session_id!r} was used after its block ended.")


def bad_branch(branch: Branch, available: int) -> UsageError:
    return UsageError(f"Cannot share {branch.length} items of {branch.parent!r}, which has {available}.")
