"""Writes a batch's results in the format that SWE-bench's evaluation reads."""

import json
import os
from collections.abc import Collection
from pathlib import Path

from harness.batch.results import read_results
from harness.workspace.store.layout import replace_file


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
