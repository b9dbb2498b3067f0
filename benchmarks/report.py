"""Writes what was measured: all of it as JSON, and as tables in Markdown."""

import json
from collections.abc import Iterable, Mapping, Sequence

from benchmarks.rows import Row, Zero
from benchmarks.run import Run

QUICK = "A quick run: small jobs, one round and no warm-up. Its figures say nothing of speed."


def as_json(setting: Mapping[str, str], runs: Sequence[Run]) -> str:
    groups = {
        run.group: {
            "seconds": run.seconds,
            "load": run.load,
            "failure": run.failure or None,
            "rows": [_record(row, run.quick) for row in run.rows],
            "series": [{"of": of, **series.summary(), "rounds": series.rounds} for of, series in run.series],
        }
        for run in runs
    }
    return json.dumps({"version": 1, "quick": runs[0].quick, "setting": setting, "groups": groups})


def as_markdown(setting: Mapping[str, str], runs: Sequence[Run]) -> str:
    blocks = [QUICK] if runs[0].quick else []
    blocks += ["## Targets", comparisons(runs, targets=True)]
    blocks += [f"**{run.group} failed:** {run.failure}" for run in runs if run.failure]
    blocks += ["## Other comparisons", comparisons(runs, targets=False), "## Every series"]
    for run in runs:
        note = f"{run.description} It took {run.seconds:.0f} s, and began at a load of {run.load:.2f}."
        blocks += [f"### {run.group}", note, all_series(run)]
    blocks += ["## Setting", _table(("", ""), setting.items())]
    return "\n\n".join(blocks) + "\n"


def comparisons(runs: Sequence[Run], *, targets: bool) -> str:
    header = ("Measure", "Farhand", "Against", "", "Ratio", "Target", "Holds")
    lines = (
        (
            row.title,
            row.ours.show(row.statistic),
            row.against.name,
            row.against.show(row.statistic),
            row.show_ratio(),
            row.show_target(),
            "-" if run.quick else "yes" if row.holds else "**no**",
        )
        for run in runs
        for row in run.rows
        if (row.target is not None) == targets
    )
    width = len(header) if targets else header.index("Target")
    return _table(header[:width], (line[:width] for line in lines))


def all_series(run: Run) -> str:
    lines = ((of, s.name, s.show_spread("p50"), s.show_spread("p99"), str(s.count)) for of, s in run.series)
    return _table(("Measure", "Side", "p50", "p99", "Samples"), lines)


def _record(row: Row, quick: bool) -> dict[str, object]:
    return {
        "title": row.title,
        "against": row.against.name,
        "statistic": row.statistic,
        "unit": row.ours.unit,
        "ours": row.ours.value(row.statistic),
        "theirs": row.against.value(row.statistic),
        "advantage": None if isinstance(row.target, Zero) else row.advantage,
        "target": row.show_target() or None,
        "holds": None if quick else row.holds,
    }


def _table(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    cells = [header, *lines]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)
