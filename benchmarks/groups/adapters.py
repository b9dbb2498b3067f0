"""A command through each host's adapter, beside that host's Docker backend or docker exec."""

import json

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
        found = json.loads(output(*words, cwd=PROJECT, env=OFFLINE).splitlines()[-1])
        title = f"A command through {found['host']}"
        ours, theirs = (
            Series(name, "seconds", _in_rounds(found["samples"][side], rounds))
            for name, side in (("Farhand", "farhand"), (found["baseline"], "docker"))
        )
        run.series += [(title, ours), (title, theirs)]
        run.report(Row(title, ours, theirs, Better(15)))


def _in_rounds(samples: list[float], rounds: int) -> list[list[float]]:
    size = len(samples) // rounds
    return [samples[start : start + size] for start in range(0, len(samples), size)]
