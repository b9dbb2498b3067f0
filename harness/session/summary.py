"""What a list of sessions shows. Plain data, so that listing imports little."""

from dataclasses import dataclass
from typing import Literal

Ending = Literal["finished", "failed", "stopped", "out_of_budget"]


@dataclass(frozen=True, slots=True)
class Summary:
    """Derived from a session's history, and stored beside it so that a list need not read that."""

    title: str = ""
    model: str = ""
    status: Ending | Literal["new", "running"] = "new"
    turns: int = 0
    cost: float | None = 0
    updated: float = 0


@dataclass(frozen=True, slots=True)
class SessionInfo:
    """A session's entry in its store's list."""

    id: str
    folder: str
    """The project folder that it was started for; empty if none."""
    parent: str | None
    created: float
    live: bool
    """It has a writer now. A session that is "running" and not live has crashed."""
    summary: Summary
