"""Names a batch's sessions, so that a later run finds them with nothing written down for each."""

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
    key: str
    """Stands for the path of the results file."""
    series: str
    """Changes when that file is made anew, so that deleting it starts the batch afresh."""

    @classmethod
    def of(cls, results: Path, *, is_new: bool) -> Self:
        key = hashlib.sha256(os.fsencode(results)).hexdigest()[:16]
        record = state_folder() / "batches" / key
        if is_new or not (series := read_file(record).decode()):
            series = secrets.token_hex(3)
            record.parent.mkdir(exist_ok=True)
            replace_file(record, series.encode(), durable=True)
        return cls(key, series)

    def task_key(self, task: Task, fingerprint: str) -> str:
        """Of this task, as it is now, in this series."""
        return hashlib.sha256(f"{task.id}\0{fingerprint}".encode()).hexdigest()[:10] + self.series

    def session_id(self, task: Task, fingerprint: str) -> str:
        slug = re.sub(r"[^A-Za-z0-9._-]+", "-", task.id).lstrip("._-")[:_SLUG_LENGTH] or "task"
        return task.session or f"{slug}-{self.task_key(task, fingerprint)}"

    def owns(self, session_id: str) -> bool:
        return re.search(f"-[0-9a-f]{{10}}{self.series}$", session_id) is not None
