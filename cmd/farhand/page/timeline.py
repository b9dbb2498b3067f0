"""Lays requests and calls out in time. It does no I/O.

On one axis, a long session's bars would be too thin to see. So the timeline is cut into strips, each with
a scale of its own: one for every few turns, and a new one for each run, which leaves out the idle time.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from farhand.page.outline import PageCall, PageTurn

_TURNS_IN_A_STRIP = 20


@dataclass(frozen=True, slots=True)
class Bar:
    """One request or call, placed in a strip."""

    kind: Literal["request", "dropped", "call", "failed", "open"]
    anchor: str
    label: str
    seconds: float
    lane: int
    left: float
    """In percent of the strip, as is the width."""
    width: float


@dataclass(frozen=True, slots=True)
class Strip:
    """A stretch of the timeline with a time scale of its own."""

    turns: Sequence[PageTurn]
    began: float
    seconds: float
    bars: Sequence[Bar]

    @property
    def lanes(self) -> int:
        return max(bar.lane for bar in self.bars) + 1


def strips(turns: Sequence[PageTurn]) -> Iterator[Strip]:
    """Cut the turns into strips, and lay out the bars of each."""
    groups: list[list[PageTurn]] = []
    for turn in turns:
        if not groups or turn.opens_run or len(groups[-1]) == _TURNS_IN_A_STRIP:
            groups.append([])
        groups[-1].append(turn)
    calls: list[PageCall] = []
    for index, group in enumerate(groups, 1):
        start, following = group[0].began.at, groups[index][0] if index < len(groups) else None
        calls = [call for call in calls if _end(call) > start]
        calls += (call for turn in group for call in turn.calls)
        limit = following.began.at if following else math.inf
        ends = [group[-1].ended, *(_end(call) for call in calls if _end(call) < limit)]
        end = limit if following and not following.opens_run else max(ends)
        seconds = max(end - start, 0.001)
        yield Strip(group, start, seconds, list(_bars(group, calls, start, seconds)))


def _end(call: PageCall) -> float:
    return call.finished.at if call.finished else math.inf


def _bars(
    turns: Sequence[PageTurn], calls: Sequence[PageCall], start: float, seconds: float
) -> Iterator[Bar]:
    def place(began: float, ended: float) -> tuple[float, float]:
        left, right = (min(max((at - start) / seconds, 0), 1) * 100 for at in (began, ended))
        return round(min(left, 99.7), 2), round(max(right - left, 0.3), 2)

    for turn in turns:
        began, number = turn.began.at, turn.number
        took, where = turn.ended - began, place(began, turn.ended)
        yield Bar("request" if turn.reply else "dropped", f"turn-{number}", f"turn {number}", took, 0, *where)

    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for call in calls:
        began, ended = call.began.at, _end(call)
        while busy and busy[0][0] < began:
            heapq.heappush(free, heapq.heappop(busy)[1])
        lane = heapq.heappop(free) if free else len(busy) + 1
        heapq.heappush(busy, (ended, lane))
        yield Bar(
            "open" if call.finished is None else "failed" if call.finished.is_error else "call",
            f"call-{call.number}",
            call.began.title or call.began.tool,
            ended - began if call.finished else start + seconds - began,
            lane,
            *place(began, ended),
        )
