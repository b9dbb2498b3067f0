"""A benchmark's samples, with their percentiles, confidence intervals and formatting."""

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from pydantic import JsonValue

Unit = Literal["seconds", "bytes", "a second", "count"]
Statistic = Literal["p50", "p99"]

FEWEST_FOR_P99 = 100
_RESAMPLES = 200
_SCALES = {"seconds": (1, " s"), "bytes": (1 << 20, " MiB"), "a second": (1, "/s"), "count": (1, "")}


@dataclass(frozen=True, slots=True)
class Series:
    """The samples of one quantity, grouped by round, since those of one round share the machine's load."""

    name: str
    unit: Unit = "seconds"
    rounds: list[list[float]] = field(default_factory=list)

    @property
    def count(self) -> int:
        """How many samples there are in all."""
        return sum(map(len, self.rounds))

    def value(self, statistic: Statistic = "p50") -> float:
        """The median or the 99th percentile of all samples."""
        return _of(self.rounds, statistic)

    def spread(self, statistic: Statistic = "p50") -> tuple[float, float]:
        """A 95% bootstrap interval, from whole rounds drawn with replacement."""
        draw = random.Random(0).choices
        values = sorted(_of(draw(self.rounds, k=len(self.rounds)), statistic) for _ in range(_RESAMPLES))
        return _rank(values, 0.025), _rank(values, 0.975)

    def show(self, statistic: Statistic = "p50") -> str:
        """The statistic as text, with its unit."""
        return show(self.value(statistic), self.unit)

    def show_spread(self, statistic: Statistic = "p50") -> str:
        """The statistic with its interval, if there are several rounds. "-" for a p99 of too few samples."""
        if statistic == "p99" and self.count < FEWEST_FOR_P99:
            return "-"
        if len(self.rounds) < 2:
            return self.show(statistic)
        scale, _ = _scale(self.value(statistic), self.unit)
        low, high = (significant(end / scale) for end in self.spread(statistic))
        return f"{self.show(statistic)} ({low} to {high})"

    def summary(self) -> dict[str, JsonValue]:
        """The statistics and their intervals, for JSON."""
        summary: dict[str, JsonValue] = {"name": self.name, "unit": self.unit, "count": self.count}
        for statistic in get_args(Statistic):
            summary |= {statistic: self.value(statistic), f"{statistic}_spread": [*self.spread(statistic)]}
        return summary


def show(value: float, unit: Unit) -> str:
    """A value as text, in a unit of a convenient size."""
    scale, suffix = _scale(value, unit)
    return f"{value:g}" if unit == "count" else f"{significant(value / scale)}{suffix}"


def significant(value: float) -> str:
    """A number to three significant digits, and never with an exponent."""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(0, decimals)}f}"


def _scale(value: float, unit: Unit) -> tuple[float, str]:
    return (1e-3, " ms") if unit == "seconds" and value < 1 else _SCALES[unit]


def _of(rounds: Sequence[Sequence[float]], statistic: Statistic) -> float:
    ordered = sorted(sample for samples in rounds for sample in samples)
    return statistics.median(ordered) if statistic == "p50" else _rank(ordered, 0.99)


def _rank(ordered: Sequence[float], share: float) -> float:
    return ordered[math.ceil(share * len(ordered)) - 1]
