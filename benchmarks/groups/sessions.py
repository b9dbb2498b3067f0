"""A session of ten times the length: its resume, and the host's work in a turn."""

import time
from itertools import pairwise

from benchmarks.rows import LINEAR, Row, Within
from benchmarks.run import Run
from benchmarks.scripted import NO_WORKSPACE, Driver
from harness import Agent, Sandbox
from harness.bench.sampling import Side, Stopwatch
from harness.context.builder import StandardBuilder
from harness.context.context import Context
from harness.llm.types import Request

_FLAT = Within(1.2)


async def measure(run: Run) -> None:
    lengths = run.pick(200, 3), run.pick(2000, 30)
    short, long = (f"{turns:,} turns" for turns in lengths)
    async with Sandbox.open(run.image, workdir=NO_WORKSPACE) as box:
        sessions = {}
        for name, turns in zip((short, long), lengths, strict=True):
            driver = Driver()
            agent = Agent(driver.model, sandbox=box)
            await driver.drive(agent, turns)
            sessions[name] = agent.session

        got = await run.compare({name: _resume(box, id) for name, id in sessions.items()}, 9, of="Resume")
        run.report(Row(f"Resume of {long}", got[long], got[short], LINEAR))

        sides = {name: _work(box, id, run.pick(20, 3)) for name, id in sessions.items()}
        got = await run.compare(sides, 6, of="The host's CPU time in a turn")
        run.report(
            Row(f"Work in a turn after {long}", got[f"{long}: own"], got[f"{short}: own"], _FLAT),
            Row(f"Building a request of {long}", got[f"{long}: build"], got[f"{short}: build"], LINEAR),
        )


def _resume(box: Sandbox, session: str) -> Side:
    """From opening the store to the model's first request."""

    async def side() -> float:
        driver, began = Driver(), time.perf_counter()
        (first,) = await driver.drive(Agent(driver.model, sandbox=box, session=session, resume=True), 0)
        return first.asked - began

    return side


def _work(box: Sandbox, session: str, turns: int) -> Side:
    """All threads count, so the store and the proxy are in it as well as the coordinator."""

    async def side() -> dict[str, list[float]]:
        driver, builder = Driver(), _TimedBuilder()
        agent = Agent(driver.model, sandbox=box, session=session, resume=True, builder=builder)
        exchanges = await driver.drive(agent, turns)
        builds = builder.seconds[1:]
        own = [
            after.asked_cpu - before.answered_cpu - build
            for (before, after), build in zip(pairwise(exchanges), builds, strict=True)
        ]
        return {"own": own, "build": builds}

    return side


class _TimedBuilder(StandardBuilder):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def build(self, context: Context, cache_key: str) -> Request:
        with Stopwatch(time.thread_time) as watch:
            request = super().build(context, cache_key)
        self.seconds.append(watch.seconds)
        return request
