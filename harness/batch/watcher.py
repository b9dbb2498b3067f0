"""`Watcher`: the callbacks through which a batch reports its progress."""

from harness.batch.results import Result
from harness.session.events import Event


class Watcher:
    """Receives a batch's progress.

    Override what you need. Each method is called on the event loop, and must not block.
    """

    def planned(self, to_run: int, to_resume: int) -> None:
        """Called once, before any task: `to_run` tasks have no result, and `to_resume` of them were begun."""

    def began(self, task_id: str) -> None:
        """A task has started."""

    def event(self, task_id: str, event: Event) -> None:
        """Something happened in the task's session."""

    def retrying(self, task_id: str, reason: str) -> None:
        """An attempt ended in an error, and another follows."""

    def ended(self, task_id: str, result: Result | None) -> None:
        """A task's result is on the disk. With None it is unfinished, and the next run resumes it."""
