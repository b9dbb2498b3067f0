"""The points in a run at which the coordinator calls whatever keeps the session's files."""

from typing import Protocol


class WorkspaceHooks(Protocol):
    """Lets checkpoints fall between one turn's calls and the next's. The defaults do nothing."""

    def before_request(self) -> None:
        """Called as a request to the model begins. No call starts until `before_calls` has returned."""
        return

    async def before_calls(self) -> None:
        """Awaited when a response has calls, before it is stored and they are dispatched."""
        return

    async def before_finish(self) -> str:
        """Awaited when the model is done. Returns a note for one more turn, or "" to let the run finish."""
        return ""

    def work_lost(self) -> bool:
        """Whether the sandbox may lack some of the model's work, which the model must then redo."""
        return False


class NoWorkspace(WorkspaceHooks):
    """The hooks of a session that keeps no files."""
