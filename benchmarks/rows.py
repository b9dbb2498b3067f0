"""A comparison of two series, and the target that it is held to."""

from dataclasses import dataclass

from harness.bench.series import Series, Statistic, significant


@dataclass(frozen=True, slots=True)
class Better:
    """At least this many times faster, or smaller."""

    times: float


@dataclass(frozen=True, slots=True)
class Within:
    """At most this many times slower, or larger."""

    times: float


@dataclass(frozen=True, slots=True)
class Zero:
    """None at all, in any round."""


LINEAR = Within(12)
"""For a job of ten times the size."""


@dataclass(frozen=True, slots=True)
class Row:
    title: str
    ours: Series
    against: Series
    target: Better | Within | Zero | None = None
    statistic: Statistic = "p50"
    headline: bool = False
    """It goes in the chart."""

    @property
    def advantage(self) -> float:
        """How many times better ours is; below 1 if it is worse. A row with the target `Zero` has none."""
        ratio = self.against.value(self.statistic) / self.ours.value(self.statistic)
        return 1 / ratio if self.ours.unit == "a second" else ratio

    @property
    def holds(self) -> bool | None:
        match self.target:
            case Better(times):
                return self.advantage >= times
            case Within(times):
                return 1 / self.advantage <= times
            case Zero():
                return not any(map(any, self.ours.rounds))
            case None:
                return None

    def show_ratio(self) -> str:
        if isinstance(self.target, Zero):
            return "-"
        if isinstance(self.target, Within) or self.advantage < 1:
            return f"{significant(1 / self.advantage)}x as much"
        return f"{significant(self.advantage)}x better"

    def show_target(self) -> str:
        match self.target:
            case Better(1) | Within(1):
                return "no worse"
            case Better(times):
                return f"{times:g}x better"
            case Within(times):
                return f"within {times:g}x"
            case Zero():
                return "none"
            case None:
                return ""
