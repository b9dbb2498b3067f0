"""Runs many tasks in one process, and records them in a results file from which a later run resumes."""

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
