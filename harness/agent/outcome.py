"""The result of a run: its status, its check, its patch, and whether that patch may lack some work."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from harness.agent.settings import Settings
from harness.coordinator import workspace_status
from harness.coordinator.state import Spent, State
from harness.errors import HarnessError
from harness.session.summary import Ending
from harness.workspace import FileChange, LeftBehind, Ref, Workspace


@dataclass(frozen=True, slots=True)
class CheckResult:
    """The exit code and the merged output of the session's check command."""

    exit_code: int
    output: str
    caveat: str = ""
    """How the sandbox may have differed from the one that the model left; empty if it did not."""
    fault: str = ""
    """Why a failure is no verdict on the work, such as a kill at a limit; empty if it is one."""

    @property
    def passed(self) -> bool:
        """Whether the check's exit code was 0."""
        return self.exit_code == 0


@dataclass(frozen=True)
class Outcome:
    """How a run ended, and what the session has changed so far."""

    session: str
    status: Ending
    reason: str
    """Why the run did not finish; empty if it did."""
    text: str
    """The model's last reply."""
    spent: Spent
    """By the whole session so far."""
    error: Exception | None = None
    """What failed the run, if that was an exception."""
    check: CheckResult | None = None
    workspace: Workspace | None = field(default=None, repr=False)
    checkpoint: str | None = None
    stale: bool = False
    """The checkpoint, and so the patch, may lack the model's last changes."""

    @property
    def cost(self) -> float | None:
        """In US dollars; None if the model's price is not known."""
        return self.spent.cost

    @cached_property
    def patch_bytes(self) -> bytes:
        """All that the session changed, for `git apply`. Read from the checkpoints when first asked for."""
        return self.workspace.diff(self.checkpoint, since=self.workspace.baseline) if self.workspace else b""

    @property
    def patch(self) -> str:
        """The same as text. `encode(errors="surrogateescape")` gives back any bytes that are not UTF-8."""
        return self.patch_bytes.decode(errors="surrogateescape")

    @cached_property
    def patch_utf8(self) -> str:
        """The patch as valid Unicode: a file whose lines near a change are not UTF-8 gets a binary one."""
        if not self.workspace:
            return ""
        return self.workspace.diff(self.checkpoint, since=self.workspace.baseline, utf8=True).decode()

    @cached_property
    def changes(self) -> list[FileChange]:
        """The files of the patch, and how much each changed."""
        return (
            self.workspace.diffstat(self.checkpoint, since=self.workspace.baseline) if self.workspace else []
        )

    @cached_property
    def commits(self) -> list[Ref]:
        """The branches, tags, stashes and detached head that hold the agent's commits."""
        return self.workspace.commits(self.checkpoint) if self.workspace else []

    @cached_property
    def left_behind(self) -> list[LeftBehind]:
        """What was made in the sandbox and is not in the patch, each with its reason."""
        return self.workspace.left_behind(self.checkpoint) if self.workspace else []


def other_work_json(refs: Sequence[Ref], left_behind: Sequence[LeftBehind]) -> dict[str, Any]:
    """The fields `commits` and `left_behind`, as events and a batch's results have them."""
    return {
        "commits": [ref._asdict() | {"commits": [each._asdict() for each in ref.commits]} for ref in refs],
        "left_behind": [each._asdict() | {"stored": each.stored} for each in left_behind],
    }


class WorkLostError(HarnessError):
    """Changes may have been lost with a sandbox, so a check or a patch would misjudge the model."""

    def __init__(self) -> None:
        super().__init__(
            "Changes that may not have been saved were lost with a sandbox, "
            "and the model could not go on to redo them."
        )


def is_lost(state: State) -> bool:
    """Whether the session's sandbox may lack some of the model's work."""
    return workspace_status.is_lost(state, partial(is_restorable, state))


def is_stale(state: State) -> bool:
    """Whether the session's last checkpoint may lack some of the model's work."""
    return workspace_status.is_stale(state, partial(is_restorable, state))


def check_caveat(state: State) -> str:
    """Why a check that runs now may not see the files just as the model left them. Empty if it will."""
    return workspace_status.check_caveat(state, partial(is_restorable, state))


def is_restorable(state: State) -> bool:
    """True if a new sandbox is filled from checkpoints. False for a mount, or with no workspace."""
    from harness.workspace.sync.host_paths import is_live  # It loads gRPC, which `farhand diff` does without.

    settings = Settings.recalled(state.settings)
    return settings.workspace is not None and not is_live(settings.sandbox, settings.workspace)
