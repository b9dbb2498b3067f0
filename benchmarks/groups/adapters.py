"""A command through each host's adapter, beside that host's Docker backend or docker exec."""

import json
from typing import Any

from benchmarks.peers.install import OFFLINE
from benchmarks.programs import output
from benchmarks.rows import Better, Row
from benchmarks.run import PROJECT, Run
from harness.bench.series import Series


async def measure(run: Run) -> None:
    rounds = run.rounds_for(10)
    for script in sorted((PROJECT / "benchmarks" / "hosts").glob("[a-z]*.py")):
        if script.stem == "timing":
            continue
        environment = output(PROJECT / "scripts" / "host-env", script.stem.replace("_", "-")).decode().strip()
        words = [f"{environment}/bin/python", "-m", f"benchmarks.hosts.{script.stem}", f"--rounds={rounds}"]
        for line in output(*words, cwd=PROJECT, env=OFFLINE).splitlines():
            if line.startswith(b'{"host"'):  # A host may print things of its own.
                _report(run, json.loads(line))


def _report(run: Run, found: dict[str, Any]) -> None:
    title = found["title"]
    ours, theirs = (Series(name, "seconds", rounds) for name, rounds in found["samples"].items())
    run.series += [(title, ours), (title, theirs)]
    run.report(Row(title, ours, theirs, Better(found["times"])))
