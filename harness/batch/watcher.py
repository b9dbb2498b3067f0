"""What a batch tells whoever shows its progress."""

from harness.batch.results import Result
from harness.session.events import Event


class Watcher:
    """Override what you need. Each method is called on the event loop, and must not block."""

    def planned(self, to_run: int, to_resume: int) -> None:
        """The batch knows what is left. Those to resume are among those to run."""

    def began(self, task_id: str) -> None:
        """A task has taken one of the batch's places."""

    def event(self, task_id: str, event: Event) -> None:
        """Something happened in the task's session."""

    def retrying(self, task_id: str, reason: str) -> None:
        """An attempt ended in an error, and another follows."""

    def ended(self, task_id: str, result: Result | None) -> None:
        """The result is on the disk. With None the task is unfinished, and the next run resumes it."""
