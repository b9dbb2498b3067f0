"""The interface of a session store. `harness.testing.StoreConformance` checks an implementation."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from harness.session.summary import SessionInfo, Summary

if TYPE_CHECKING:
    from harness.session.inputs import Input
    from harness.session.items import Item


@dataclass(frozen=True, slots=True)
class Branch:
    """Where a fork leaves its parent: it shares the first `length` items of the parent's history."""

    parent: str
    length: int


class SessionWriter(Protocol):
    """The right to append to one session."""

    async def append(self, items: Sequence[Item], summary: Summary) -> None:
        """Store all of the items and the summary durably, or none. If cancelled, it may be either."""

    async def mail(self, start: int, *, wait: bool = False) -> Sequence[Input]:
        """The inputs ever posted to the session, oldest first, less the first `start` of them.

        With `wait`, return only once there is one. It may be called during an `append`, or twice at once.
        """


class SessionStore(Protocol):
    """Keeps each session's append-only history, and its mailbox of inputs.

    Each method that takes an id raises `SessionNotFoundError` if there is no such session.
    """

    async def create(
        self,
        session_id: str,
        *,
        folder: str,
        items: Sequence[Item],
        summary: Summary,
        branch: Branch | None = None,
    ) -> None:
        """Make a session with its first items.

        Args:
            session_id: Its id.
            folder: The project's directory; empty if there is none.
            items: Its first items, after any that it shares.
            summary: What a list shows of it.
            branch: For a fork, the history that it shares. It gets none of its parent's mail.

        Raises:
            SessionExistsError: The id is taken.
        """

    def write(self, session_id: str) -> AbstractAsyncContextManager[SessionWriter]:
        """Become the session's one writer, or raise `SessionBusyError`. A crash gives the right up."""

    async def read(self, session_id: str) -> Sequence[Item]:
        """The whole history, with what a fork shares. Needs no writer, and hinders none."""

    async def post(self, session_id: str, arrival: Input) -> None:
        """Put an input in the mailbox durably, and wake the writer. A repeated id changes nothing."""

    async def info(self, session_id: str) -> SessionInfo:
        """The session's summary, and whether it has a writer now."""

    async def sessions(self) -> Sequence[SessionInfo]:
        """The `info` of every session, the last updated first."""

    async def remove(self, session_id: str) -> None:
        """Delete a session, or raise `SessionBusyError`. Its forks keep what they share."""

    async def aclose(self) -> None:
        """Release the store's connections and threads."""
