"""Reads a JSON Lines file of tasks, and reports all of its bad lines at once."""

import codecs
import json
import math
from collections import Counter
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

from harness.errors import UsageError


def read_lines(path: Path, accept: Callable[[dict[str, Any]], object]) -> None:
    """Give each line's object to `accept`. Blank lines are skipped.

    Args:
        path: A UTF-8 file with one JSON object a line.
        accept: Raises UsageError for a line that it refuses.

    Raises:
        UsageError: The file cannot be read, is empty, or has bad lines, all of which it lists.
    """
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"{path} is UTF-16. Save it as UTF-8.")
    # Files that were joined end to end may each have begun with a byte-order mark.
    lines = [line.removeprefix(codecs.BOM_UTF8) for line in data.splitlines()]
    if not any(map(bytes.strip, lines)):
        raise UsageError(f'{path} has no tasks. A line looks like {{"id": "one", "prompt": "Fix the test"}}.')
    if b"".join(lines).lstrip().startswith(b"[") and data.rstrip().endswith(b"]"):
        raise UsageError(f"{path} is a JSON list. Write one object a line, as `jq -c '.[]'` does.")
    problems: dict[str, list[int]] = {}
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                accept(_parse(line))
        except UsageError as error:
            problems.setdefault(str(error), []).append(number)
    if problems:
        listed = (f"\n  {_name(numbers)}: {problem}" for problem, numbers in problems.items())
        raise UsageError(f"Nothing was run, because of these lines of {path}:{''.join(listed)}")


def _parse(line: bytes) -> dict[str, Any]:
    try:
        value = json.loads(
            line.decode(), object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite
        )
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8. Save the file with that encoding.") from None
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise UsageError(f"it is not JSON ({problem}). Write each task as one object on one line.") from None
    except RecursionError:
        raise UsageError("it is nested too deeply.") from None
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not isinstance(value, dict):
        raise UsageError("it is not a JSON object. Write each task as one object on one line.")
    return value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise ValueError(f"{Counter(key for key, _ in pairs).most_common(1)[0][0]} is set twice.")
    return fields


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a number that JSON can hold. Write null.")
    return number


def _name(numbers: list[int]) -> str:
    """Such as "line 3" or "lines 1-4, 7"."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = (f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"line{'s' if numbers[1:] else ''} {', '.join(spans)}"
