"""Tells whether a session's sandbox holds what the model left there, and what follows if it does not."""

from harness.agent.settings import Settings
from harness.coordinator.state import Custody, State
from harness.errors import HarnessError

CAVEATS: dict[Custody, str] = {
    "checked before": "An earlier check may have run here, in whole or in part, and changed the files.",
    "restored": "The check ran in a new sandbox, without ignored files or anything outside the workspace.",
}


class WorkLostError(HarnessError):
    """A check, or a patch, would blame the model for what a sandbox lost."""

    def __init__(self) -> None:
        super().__init__(
            "Changes that may not have been saved were lost with a sandbox, "
            "and the model could not go on to redo them."
        )


def custody_of(state: State) -> Custody:
    """A workdir that is a folder of the host outlives every sandbox, which the fold cannot know."""
    if state.custody == "lost":
        from harness.workspace.shared import is_live  # It loads gRPC, which `farhand diff` does without.

        settings = Settings.recalled(state.settings)
        if settings.workspace is not None and is_live(settings.sandbox, settings.workspace):
            return "restored"
    return state.custody


def is_stale(state: State) -> bool:
    """Whether the last checkpoint may lack some of the model's work."""
    return state.checkpoint is not None and (state.unsaved or custody_of(state) == "lost")
