"""Tells from a session's history whether its sandbox holds what the model left there. No I/O."""

from collections.abc import Iterable
from typing import Literal

from harness.coordinator.state import State
from harness.errors import HarnessError
from harness.session.items import Attached, Item, Responded, RunStarted

Custody = Literal["as left", "checked before", "restored", "lost"]
"""What has become of the files since the model's last response. Only "lost" may lack some of its work."""

CAVEATS: dict[Custody, str] = {
    "checked before": "An earlier check may have been cut short in this sandbox, and have changed its files.",
    "restored": "The check ran in a new sandbox, without ignored files or anything outside the workspace.",
}


class WorkLostError(HarnessError):
    """A score, or a patch, would blame the model for what a sandbox lost."""

    def __init__(self, session: str) -> None:
        super().__init__(
            "The sandbox was lost with changes that may not have been saved, and the model could not go on "
            f"to redo them. To start the task afresh, `farhand rm --force {session}` and run the batch again."
        )


def custody_of(history: Iterable[Item], *, on_host: bool) -> Custody:
    """`on_host` says that the workdir is a folder of the host, which outlives every sandbox."""
    state = State()
    custody: Custody = "as left"
    for item in history:
        match item:
            case Responded():
                custody = "as left"  # The model is told of a new sandbox before it is asked.
            case Attached() if state.sandbox and state.sandbox.sandbox_id != item.sandbox_id:
                is_lost = custody == "lost" or (state.unsaved and not on_host)
                custody = "lost" if is_lost else "restored"
            case RunStarted() if custody == "as left" and not state.unsaved:
                if state.summary.status in ("finished", "out_of_budget", "failed"):
                    custody = "checked before"
        state.apply(item)
    return custody
