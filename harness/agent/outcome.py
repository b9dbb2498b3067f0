"""How a run went."""

from dataclasses import dataclass, field
from functools import cached_property

from harness.coordinator.state import Spent
from harness.session.summary import Ending
from harness.workspace import FileChange, Workspace


@dataclass(frozen=True, slots=True)
class CheckResult:
    exit_code: int
    output: str
    caveat: str = ""
    """How the sandbox may have differed from the one that the model left; empty if it did not."""

    @property
    def passed(self) -> bool:
        return self.exit_code == 0


@dataclass(frozen=True)
class Outcome:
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
    def changes(self) -> list[FileChange]:
        return (
            self.workspace.diffstat(self.checkpoint, since=self.workspace.baseline) if self.workspace else []
        )
