"""Decides what removing a session or its sandbox would lose, and says how to keep it."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from harness.agent.advice import copy_command
from harness.home import state_folder
from harness.sandbox import SandboxInfo
from harness.session.summary import SessionInfo
from harness.text import one_line
from harness.workspace import Workspace

IDLE_LIMIT = timedelta(days=7)
"""How long the stopped sandbox of an ended session is kept for a resume."""
HOME_LABEL = "farhand.home"
"""Tells this state folder's sandboxes from those of other users of the engine, and of the first release."""
_MOST_NAMED = 10


def home_label() -> str:
    return hashlib.sha256(os.fsencode(state_folder().resolve())).hexdigest()[:16]


def is_idle(info: SessionInfo, now: float) -> bool:
    """Whether the session's last run ended, and nothing has happened in it for `IDLE_LIMIT`."""
    has_ended = not info.live and info.summary.status not in ("new", "running")
    return has_ended and now - info.summary.updated > IDLE_LIMIT.total_seconds()


@dataclass(frozen=True)
class Holdings:
    """What a session has that its user does not."""

    session_id: str
    is_checkpointed: bool = False
    """False if it has no workspace, so that nothing in its sandbox is known or saved."""
    unsaved: bool = False
    only_in_sandbox: tuple[str, ...] = ()
    unapplied: bool = False
    refs: tuple[str, ...] = ()
    """The names under which the agent's unapplied commits are."""
    stored_aside: tuple[str, ...] = ()
    """Files that the host has, but that are not in the diff."""

    @classmethod
    def of(cls, session_id: str, workspace: Workspace | None, *, unsaved: bool) -> Self:
        """Read the latest checkpoint. It blocks."""
        if workspace is None or workspace.spec.mode == "mount":
            return cls(session_id, is_checkpointed=workspace is not None)
        left = workspace.unapplied_left_behind()
        return cls(
            session_id,
            is_checkpointed=True,
            unsaved=unsaved,
            only_in_sandbox=tuple(each.path for each in left if each.only_in_sandbox),
            unapplied=workspace.has_unapplied_files(),
            refs=tuple(ref.name for ref in workspace.unapplied_commits()),
            stored_aside=tuple(each.path for each in left if each.stored),
        )

    def lets_expire(self, box: SandboxInfo) -> bool:
        """Whether the checkpoint can stand in for the sandbox.

        The first release stored neither commits nor what was left behind, so its sandboxes never expire.
        """
        is_known = self.is_checkpointed and HOME_LABEL in box.labels
        return is_known and not (self.unsaved or self.only_in_sandbox)

    def at_risk(self, *, has_sandbox: bool) -> str:
        """What removal would lose, and how to keep it, with no final full stop. Empty if nothing."""
        session, risks = self.session_id, []
        if self.unsaved:
            risks.append(
                f"Session {session} may have changes that are only in its sandbox. "
                f"Save them with `farhand resume {session}`"
            )
        elif self.unapplied:
            risks.append(
                f"Session {session} has changes that were not applied. "
                f"Keep them with `farhand apply {session}`"
            )
        if self.refs:
            risks.append(
                f"Session {session} has commits that were not applied, on {listed(self.refs)}. "
                f"Keep them with `farhand apply {session} --branch NAME`"
            )
        if self.only_in_sandbox and has_sandbox:
            risks.append(
                f"The sandbox of session {session} holds the only copy of {listed(self.only_in_sandbox)}. "
                f"Copy out what you need, as with `{copy_command(session, self.only_in_sandbox)}`"
            )
        return ". ".join(risks)


def listed(names: Iterable[str]) -> str:
    """Untrusted names as one line of bounded length."""
    every = list(names)
    more = f" and {len(every) - _MOST_NAMED} more" if every[_MOST_NAMED:] else ""
    return ", ".join(one_line(name, 200) for name in every[:_MOST_NAMED]) + more
