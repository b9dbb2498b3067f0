"""Many sessions in one process, with a results file that a second run goes on from."""

from harness.batch.batch import Batch, Ending
from harness.batch.lines import read_lines
from harness.batch.predictions import write_predictions
from harness.batch.results import BatchBusyError, Result, Status, read_results
from harness.batch.task import Task
from harness.batch.watcher import Watcher

__all__ = [
    "Batch",
    "BatchBusyError",
    "Ending",
    "Result",
    "Status",
    "Task",
    "Watcher",
    "read_lines",
    "read_results",
    "write_predictions",
]
