"""Shows a batch's progress: a line for each result, and at a terminal the totals and running tasks too."""

import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from farhand import status
from farhand.display import terminal, words
from farhand.display.live_area import LiveArea, bar
from farhand.display.terminal import Line, Style
from harness.batch import Batch, Ending, Result, Status, Task, Watcher
from harness.images import Progress
from harness.session import events
from harness.text import one_line

_STYLES: dict[Status, Style] = {
    "passed": "green",
    "finished": "green",
    "failed": "red",
    "out_of_budget": "yellow",
    "error": "red",
}
_MOST_SHOWN = 8
_MOST_NOTICES = 20


@dataclass(slots=True)
class _Running:
    doing: str = "starting"
    since: float = field(default_factory=time.monotonic)


class BatchDisplay(LiveArea, Watcher):
    """The `Watcher` of `farhand batch`."""

    def __init__(self, *, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json
        self._out = terminal.stderr if as_json else terminal.stdout
        self._running: dict[str, _Running] = {}
        self._counts: Counter[Status] = Counter()
        self._said: set[str] = set()
        self._progress_at = 0.0
        self._slowed_until = 0.0
        self._began = time.monotonic()

    @contextmanager
    def showing(self, batch: Batch) -> Iterator[None]:
        """Show this batch for the length of the block."""
        self._batch = batch
        with self:
            yield

    def planned(self, to_run: int, to_resume: int) -> None:
        self._counts = Counter(result.status for result in self._batch.results.values())
        done = f", {self._counts.total():,} done before" if self._counts else ""
        resumed = f" ({to_resume:,} resumed)" if to_resume else ""
        self._out.print(f"{words.count(len(self._batch.tasks), 'task')}{done}, {to_run:,} to run{resumed}.")
        if terminal.stderr.can_redraw:
            self._draw_on(terminal.stderr)

    def began(self, task_id: str) -> None:
        self._running[task_id] = _Running()

    def progress(self, progress: Progress) -> None:
        self._progress_at = time.monotonic()
        super().progress(progress)

    def event(self, task_id: str, event: events.Event) -> None:
        running = self._running.get(task_id) or _Running()
        match event:
            case events.TurnBegan():
                running.doing = f"turn {event.turn}"
            case events.CallBegan():
                running.doing = one_line(event.title)
            case events.RunFinished():
                running.doing = "checking"
            case events.Retrying():
                running.doing = one_line(event.reason)
                if time.monotonic() > self._slowed_until:
                    self._slowed_until = time.monotonic() + 60
                    self.warn(f"{one_line(event.reason)} Trying again in {words.duration(event.delay)}.")
            # Tasks that share a workspace have the same things to say of it.
            case events.Notice(text=text) if running.doing != "checking" or event.level == "warning":
                if text not in self._said and len(self._said) < _MOST_NOTICES:
                    self._said.add(text)
                    (self.warn if event.level == "warning" else terminal.note)(f"{task_id}: {text}")

    def retrying(self, task_id: str, reason: str) -> None:
        self._running[task_id].doing = "trying again"
        self.warn(f"{task_id} is tried again: {one_line(reason)}")

    def ended(self, task_id: str, result: Result | None) -> None:
        self._running.pop(task_id, None)
        if result is None:
            return
        self._counts[result.status] += 1
        total = str(len(self._batch.tasks))
        cost = "" if result.cost is None else f", {words.dollars(result.cost)}"
        self._out.print(
            ("dim", f"{self._counts.total():>{len(total)}}/{total} "),
            (_STYLES[result.status], f"{_name(result.status):<13} "),
            task_id,
            ("dim", f"  {words.count(result.turns, 'turn')}, {words.duration(result.seconds)}{cost}"),
            f"  {one_line(result.reason, 400)}" if result.reason else "",
        )
        if self._as_json:
            terminal.stdout.print_json({"type": "result", **dict(result)})

    def finish(self, batch: Batch, ending: Ending, results: Path) -> int:
        """Print the summary and return the exit status. A failed check is no error of the batch."""
        left, errors = len(batch.tasks) - len(batch.results), self._counts["error"]
        code = {
            "complete": status.FAILED if errors else status.FINISHED,
            "out_of_budget": status.OUT_OF_BUDGET,
            "stopped": status.INTERRUPTED,
        }[ending]
        scores = [result.score for result in batch.results.values() if result.score is not None]
        priced = all(result.cost is not None for result in batch.results.values())
        self._out.print(
            ", ".join(filter(None, [self._tally(), f"{left:,} unfinished" if left else ""])),
            f". Score {sum(scores):g}/{len(scores)} ({sum(scores) / len(scores):.1%})" if scores else "",
            f". Cost {words.dollars(batch.cost if priced else None)}. Results: {results}",
        )
        if ending == "out_of_budget":
            self.warn("The total cost reached its cap. To go on, run again with a higher --max-total-cost.")
        elif left or errors:
            terminal.note(
                "The same command again goes on with the tasks that are unfinished or had an error."
            )
        if self._as_json:
            summary = {"version": 1, "at": time.time(), "type": "summary", "status": ending}
            counts = {str(status): self._counts[status] for status in _STYLES} | {"unfinished": left}
            cost = batch.cost if priced else None
            terminal.stdout.print_json({**summary, "exit_status": code, "tasks": counts, "cost": cost})
        return code

    def _tally(self) -> str:
        return ", ".join(f"{self._counts[each]:,} {_name(each)}" for each in _STYLES if self._counts[each])

    def _lines(self) -> Sequence[Line]:
        """The drawing thread calls this, so it copies what the event loop changes."""
        now, running = time.monotonic(), list(self._running.copy().items())
        done, total = self._counts.copy().total(), len(self._batch.tasks)
        cost = words.dollars(self._batch.cost) if self._batch.cost else ""
        facts = [self._tally(), f"{len(running)} running", cost, words.duration(now - self._began)]
        lines: list[Line] = [
            [*bar(done / total), f"{done}/{total}  ", ("dim", " · ".join(filter(None, facts)))]
        ]
        lines += (
            [("dim", f"{words.duration(now - task.since):>8} "), task_id, ("dim", f"  {task.doing}")]
            for task_id, task in running[:_MOST_SHOWN]
        )
        return [*lines, *super()._lines()] if now - self._progress_at < 2 else lines


def _name(each: Status) -> str:
    return each.replace("_", " ")


def list_tasks(tasks: Collection[Task], *, as_json: bool) -> None:
    """Print the tasks, for --dry-run."""
    rows = [
        {
            "id": task.id,
            "model": task.model_name,
            "image": task.sandbox.image,
            "workspace": task.workspace and task.workspace.source,
            "check": task.options.get("check"),
            "prompt": task.prompt,
        }
        for task in tasks
    ]
    if not as_json:
        cells = ([one_line(str(value or "-"), 60) for value in row.values()] for row in rows)
        terminal.stdout.print_table([name.upper() for name in rows[0]], cells)
        return
    for task, row in zip(tasks, rows, strict=True):
        terminal.stdout.print_json({"version": 1, "type": "task", **row, "metadata": task.metadata})
