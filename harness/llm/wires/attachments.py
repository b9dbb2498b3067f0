"""Collects and merges the unknown fields ("attachments") that a provider streams, to send them back later."""

from collections.abc import Container, Iterable
from typing import Any

from harness.llm.quirks import NOT_SENT_BACK

Json = dict[str, Any]

_TEXT_FIELDS = ("text", "summary")


def attachments(piece: Json, known: Container[str]) -> Json:
    """Return the fields of `piece` to send back: those that have a value and are not `known`."""
    return {
        name: value
        for name, value in piece.items()
        if name not in known and name not in NOT_SENT_BACK and value not in (None, "", [], {})
    }


def merge_pieces(pieces: Iterable[Json]) -> Json:
    """Merge streamed pieces into the object that the server would have sent without streaming."""
    values: dict[str, list[Any]] = {}
    for piece in pieces:
        for name, value in piece.items():
            values.setdefault(name, []).append(value)
    return {name: _merge_value(name, found) for name, found in values.items()}


def _merge_value(name: str, values: list[Any]) -> Any:
    values = [value for value in values if value is not None]
    if not values:
        return None
    if all(isinstance(value, str) for value in values):
        # A label, such as a format's name, comes again with each piece.
        repeated = name not in _TEXT_FIELDS and len(set(values) - {""}) == 1
        return max(values) if repeated else "".join(values)
    if all(isinstance(value, dict) for value in values):
        return merge_pieces(values)
    if all(isinstance(value, list) for value in values):
        return _merge_entries([entry for value in values for entry in value])
    return values[-1]


def _merge_entries(entries: list[Any]) -> list[Any]:
    runs: list[list[Any]] = []
    labels: Json = {}
    for entry in entries:
        if not runs or not _continues(runs[-1][-1], labels, entry):
            runs.append([])
            labels = {}
        runs[-1].append(entry)
        if isinstance(entry, dict):
            labels |= _labels(entry)
    return [merge_pieces(run) if len(run) > 1 else run[0] for run in runs]


def _continues(last: Any, labels: Json, entry: Any) -> bool:
    """Whether `entry` is more of the entry before it: it has the same labels, and that is not yet signed."""
    if not isinstance(last, dict) or not isinstance(entry, dict) or "signature" in labels:
        return False
    streamed = "index" in entry or any(name in entry for name in (*_TEXT_FIELDS, "signature"))
    return streamed and all(labels.get(name, value) == value for name, value in _labels(entry).items())


def _labels(entry: Json) -> Json:
    return {
        name: value for name, value in entry.items() if name not in _TEXT_FIELDS and value not in (None, "")
    }
