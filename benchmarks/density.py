"""What each sandbox costs the process that holds it. Linux only: it reads /proc.

Run it as `python -m benchmarks.density [COUNT…]`.
"""

import asyncio
import gc
import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from harness import SandboxPool
from harness.batch import Batch, Task, read_results
from harness.llm.types import Request
from harness.testing.model import ScriptedModel, Step, bash

Figures = dict[str, float]


def measure(counts: Sequence[int] = (10, 100)) -> list[dict[str, object]]:
    """A row for each count of idle sandboxes in a pool, and of sessions in a batch that wait for a model.

    Each row comes from a new process. `before` is that process after it has used and removed one sandbox,
    `holding` is with all of them up, and `each` is the difference divided by the count.
    """
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        return [processes.submit(_row, kind, count).result() for kind in _HOLDERS for count in counts]


def _row(kind: str, count: int) -> dict[str, object]:
    async def twice() -> dict[str, object]:
        await _HOLDERS[kind](1)
        before = _usage()
        holding, seconds = await _HOLDERS[kind](count)
        each = {name: round((holding[name] - before[name]) / count, 3) for name in before}
        figures = {"before": before, "holding": holding, "each": each}
        return {"kind": kind, "count": count, "seconds_to_start": round(seconds, 1), **figures}

    with tempfile.TemporaryDirectory() as home:
        os.environ["FARHAND_HOME"] = home
        return asyncio.run(twice())


def _usage() -> Figures:
    gc.collect()
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "memory_mib": round(int(status["VmRSS"].split()[0]) / 1024, 1),
        "threads": int(status["Threads"]),
        "descriptors": len(os.listdir("/proc/self/fd")),
    }


async def _pool(count: int) -> tuple[Figures, float]:
    began = time.monotonic()
    async with SandboxPool(size=count) as pool:
        assert pool.ready == count
        return _usage(), time.monotonic() - began


async def _batch(count: int) -> tuple[Figures, float]:
    """Measured when every session has run a command, and has asked the model again."""
    began, all_waiting = time.monotonic(), asyncio.Barrier(count)
    measured = []

    async def script(request: Request) -> Step:
        if len(request.messages) == 1:
            return bash("true")
        if await all_waiting.wait() == 0:
            measured.append((_usage(), time.monotonic() - began))
        return "Done."

    model = ScriptedModel(script)
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.jsonl")
        async with asyncio.timeout(600), Batch(results, parallel=count) as batch:
            for number in range(count):
                batch.add(Task(str(number), "Run a command.", model))
            await batch.run()
        assert [result.status for result in read_results(results)] == ["finished"] * count
    return measured[0]


_HOLDERS = {"pool": _pool, "batch": _batch}

if __name__ == "__main__":
    for row in measure([int(count) for count in sys.argv[1:]] or (10, 100)):
        print(json.dumps(row))
