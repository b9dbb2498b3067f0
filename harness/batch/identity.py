"""Derives the ids of a batch's sessions, so that a later run finds them with no record of each."""

import hashlib
import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness.batch.task import Task
from harness.home import state_folder
from harness.workspace.store.layout import read_file, replace_file

_SLUG_LENGTH = 64


@dataclass(frozen=True, slots=True)
class BatchIdentity:
    """Tells one batch's sessions and sandboxes from those of any other."""

    key: str
    """A hash of the results file's path."""
    series: str
    """A random value, changed when that file is made anew, so that deleting it restarts the batch."""

    @classmethod
    def of(cls, results: Path, *, is_new: bool) -> Self:
        """The identity of the batch that writes `results`. With `is_new`, a new series begins."""
        key = hashlib.sha256(os.fsencode(results)).hexdigest()[:16]
        record = state_folder() / "batches" / key
        if is_new or not (series := read_file(record).decode()):
            series = secrets.token_hex(3)
            record.parent.mkdir(exist_ok=True)
            replace_file(record, series.encode(), durable=True)
        return cls(key, series)

    def task_key(self, task: Task, fingerprint: str) -> str:
        """A short key for this version of the task, in this series."""
        return hashlib.sha256(f"{task.id}\0{fingerprint}".encode()).hexdigest()[:10] + self.series

    def session_id(self, task: Task, fingerprint: str) -> str:
        """The session that the task names, or else an id made from the task's id and key."""
        slug = re.sub(r"[^A-Za-z0-9._-]+", "-", task.id).lstrip("._-")[:_SLUG_LENGTH] or "task"
        return task.session or f"{slug}-{self.task_key(task, fingerprint)}"

    def owns(self, session_id: str) -> bool:
        """Whether `session_id` is one that this series made up."""
        return re.search(f"-[0-9a-f]{{10}}{self.series}$", session_id) is not None
