"""What many sandboxes at once cost the process that holds them. Each figure is one sample."""

from typing import Any

from benchmarks import density
from benchmarks.rows import LINEAR, Row
from benchmarks.run import Run
from harness.bench.series import Series, Unit
from harness.concurrency import in_thread


async def measure(run: Run) -> None:
    few, many = run.pick(10, 1), run.pick(100, 10)
    found: list[dict[str, Any]] = await in_thread(density.measure, (few, many))
    starts: dict[str, list[Series]] = {}
    for row in found:
        each = row["each"]
        figures: list[tuple[str, Unit, float]] = [
            ("start of all", "seconds", row["seconds_to_start"]),
            ("memory for each", "bytes", each["memory_mib"] * (1 << 20)),
            ("threads for each", "count", each["threads"]),
            ("descriptors for each", "count", each["descriptors"]),
        ]
        series = [Series(f"{row['count']} at once: {name}", unit, [[value]]) for name, unit, value in figures]
        run.series += [(f"Sandboxes in a {row['kind']}", one) for one in series]
        starts.setdefault(row["kind"], []).append(series[0])
    for kind, (small, large) in starts.items():
        run.report(Row(f"Starting {many} sandboxes in a {kind}", large, small, LINEAR))
