"""Progress reports from pulls and builds."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Progress:
    """`done` of `total` parts of `task` are finished. `total` is None when nobody knows it."""

    task: str
    done: int = 0
    total: int | None = None
    detail: str = ""
    """A line that a Dockerfile's step printed. Untrusted text."""


OnProgress = Callable[[Progress], None]
"""May be called from any thread, and must return quickly."""


def silent(progress: Progress) -> None:
    """An `OnProgress` that shows nothing."""


def raise_on_error(events: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Yield an engine's events, and raise at an error. The HTTP status comes too early to tell of one."""
    from docker.errors import APIError

    for event in events:
        if failure := event.get("errorDetail", {}).get("message") or event.get("error"):
            raise APIError(failure, explanation=failure)
        yield event
