"""Tells whether a session's sandbox holds what the model left there, and what follows if it does not."""

from harness.agent.settings import Settings
from harness.coordinator.state import State
from harness.errors import HarnessError


class WorkLostError(HarnessError):
    """A check, or a patch, would blame the model for what a sandbox lost."""

    def __init__(self) -> None:
        super().__init__(
            "Changes that may not have been saved were lost with a sandbox, "
            "and the model could not go on to redo them."
        )


def is_lost(state: State) -> bool:
    """Whether the sandbox may lack some of the model's work."""
    return state.custody == "lost" and _comes_from_checkpoints(state)


def is_stale(state: State) -> bool:
    """Whether the last checkpoint may lack some of the model's work."""
    return state.checkpoint is not None and (state.unsaved or is_lost(state))


def caveat(state: State) -> str:
    """Why a check that runs now may not see the files just as the model left them. Empty if it will."""
    match state.custody:
        case "as left":
            return ""
        case "checked before":
            return "An earlier check may have run here, in whole or in part, and changed the files."
        case _ if _comes_from_checkpoints(state):
            return (
                "The check ran in a new sandbox, without caches, dependencies or files outside the workspace."
            )
        case _:
            return "The check ran in a new sandbox, which has only the files that outlived the last one."


def _comes_from_checkpoints(state: State) -> bool:
    """Not so a folder of the host, nor the files of a session that has no workspace. The fold cannot know."""
    from harness.workspace.shared import is_live  # It loads gRPC, which `farhand diff` does without.

    settings = Settings.recalled(state.settings)
    return settings.workspace is not None and not is_live(settings.sandbox, settings.workspace)
