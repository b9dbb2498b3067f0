"""The results file: one JSON object a line, only ever appended to. A task's last line is its result."""

import json
import os
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from harness.concurrency import finish_in_thread
from harness.errors import HarnessError, UsageError
from harness.locks import try_lock, unlock_and_close
from harness.workspace.store.layout import replace_file

Status = Literal["passed", "failed", "finished", "out_of_budget", "error"]
"""Only "error" is a failure of Farhand or of what it runs on, and only that is tried again."""

_LONG_FIELDS = {"patch", "text", "check_output", "metadata", "commits", "left_behind"}


class BatchBusyError(HarnessError):
    """Another batch is writing the same results file."""

    retry_safe = True


class Result(BaseModel):
    """One line of the results file: how a task ended, what it cost, and the work that it made."""

    model_config = ConfigDict(frozen=True)

    id: str
    version: Literal[1] = 1
    status: Status
    score: float | None = None
    """1 or 0 for a task with a check, unless there was an error."""
    reason: str = ""
    cost: float | None = 0
    """In US dollars, over all attempts; None if the model's price is not known."""
    session: str | None = None
    """None if its sandbox never started."""
    model: str
    turns: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    seconds: float = 0
    """Since the last run of the batch took the task up."""
    attempts: int = 1
    at: float = 0
    fingerprint: str
    metadata: Any = None
    text: str = ""
    """The model's last reply."""
    check_exit_code: int | None = None
    check_output: str | None = None
    patch: str = ""
    commits: list[dict[str, Any]] = []
    """The branches, tags and stashes that hold the agent's commits. The patch has only its working tree."""
    left_behind: list[dict[str, Any]] = []
    """What the agent made that is not in the patch."""

    def brief(self) -> "Result":
        """A copy without the long fields, which would add up in memory over a large batch."""
        return Result(**self.model_dump(exclude=_LONG_FIELDS))


def read_results(path: str | os.PathLike[str]) -> Iterator[Result]:
    """Yield the result on each line of a results file, oldest first. It is safe while a batch runs.

    A task that was run again has several, of which the last counts.

    Raises:
        UsageError: A line is not a result.
        OSError: The file cannot be read.
    """
    return (result for result, _ in _scan(Path(path)))


def _scan(path: Path) -> Iterator[tuple[Result, int]]:
    """Each result, and the offset of its end. A last line that a crash cut short is left out."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                yield Result.model_validate(json.loads(line)), file.tell()
            except ValueError as error:
                unended = not line.endswith(b"\n") and line.startswith((b"{", b"\0"))
                if unended and not isinstance(error, ValidationError):
                    return
                raise UsageError(
                    f"Line {number} of {path} is not a result that this version of Farhand wrote. "
                    "Delete that line, or keep the results in another file."
                ) from None


class ResultsFile:
    """The results file, open for appending and locked until `close` or the end of the process.

    Raises BatchBusyError if another batch holds it.
    """

    def __init__(self, path: Path) -> None:
        self.is_new = not path.exists()
        self._path = path
        self._writing = threading.Lock()
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            if not try_lock(self._descriptor):
                raise BatchBusyError(f"Another batch is writing {path}. Wait for it, or stop it.")
            self.earlier = self._recover()
        except BaseException:
            self.close()
            raise

    async def append(self, result: Result) -> None:
        """Append a result, and return once it is on the disk."""
        line = json.dumps(dict(result)).encode() + b"\n"
        await finish_in_thread(self._write, line)

    def close(self) -> None:
        """Release the file, for another batch to use."""
        unlock_and_close(self._descriptor)

    def _recover(self) -> list[Result]:
        """Read what is there, and leave the file so that the next line starts cleanly."""
        scanned = [(result.brief(), end) for result, end in _scan(self._path)]
        end = scanned[-1][1] if scanned else 0
        if end < os.fstat(self._descriptor).st_size:
            os.ftruncate(self._descriptor, end)
        if end and os.pread(self._descriptor, 1, end - 1) != b"\n":
            self._write(b"\n")
        return [result for result, _ in scanned]

    def _write(self, data: bytes) -> None:
        with self._writing:
            end, rest = os.fstat(self._descriptor).st_size, memoryview(data)
            try:
                while rest:
                    rest = rest[os.write(self._descriptor, rest) :]
                os.fsync(self._descriptor)
            except OSError as error:
                with suppress(OSError):  # Or the next line would be joined to this piece.
                    os.ftruncate(self._descriptor, end)
                raise OSError(error.errno, error.strerror, str(self._path)) from None


def write_predictions(
    results: str | os.PathLike[str], path: str | os.PathLike[str], ids: Collection[str] | None = None
) -> int:
    """Write a prediction for each task that has a result other than an error.

    Args:
        results: A batch's results file.
        path: The file to replace. As SWE-bench expects, a `.json` file gets one list, and any other
            gets one object a line.
        ids: Only these tasks. By default, all.

    Returns:
        How many were written.
    """
    latest = {result.id: result for result in read_results(results) if ids is None or result.id in ids}
    predictions = [
        {"instance_id": result.id, "model_name_or_path": result.model, "model_patch": result.patch}
        for result in latest.values()
        if result.status != "error"
    ]
    values: list[object] = [predictions] if Path(path).suffix == ".json" else [*predictions]
    replace_file(Path(path), "".join(json.dumps(value) + "\n" for value in values).encode())
    return len(predictions)
