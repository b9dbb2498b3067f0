"""Where a Bash call's time goes, from the model's response to the next request.

The parts are cut from real turns at the seams of the store and the operation manager, so in each turn
they add up to the whole.
"""

import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from unittest.mock import patch

from benchmarks.run import Run
from benchmarks.scripted import NO_WORKSPACE, Driver
from harness import Agent, Sandbox
from harness.bench.probes import PAUSE
from harness.bench.sampling import Stopwatch
from harness.session.inputs import Input
from harness.session.items import Item, Responded
from harness.session.sqlite import SqliteStore
from harness.session.store import SessionWriter
from harness.session.summary import Summary
from sandbox_agent.manager import Detach, Listener
from sandbox_agent.wire import sandbox_pb2 as wire


@dataclass
class _Trip:
    committing: float
    submitted: float = 0
    heard: float = 0
    operation: wire.Operation = field(default_factory=wire.Operation)
    updates: list[wire.Update] = field(default_factory=list)


async def measure(run: Run) -> None:
    trips: list[_Trip] = []
    driver = Driver()
    async with Sandbox.open(run.image, workdir=NO_WORKSPACE) as box, aclosing(_Store(trips)) as store:
        submit = box.operations.submit

        def watched(operation: wire.Operation, listener: Listener, *rest: wire.Offsets | None) -> Detach:
            if not trips:
                return submit(operation, listener, *rest)
            trip = trips[-1]

            def listen(update: wire.Update) -> None:
                trip.heard = time.perf_counter()
                trip.updates.append(update)
                listener(update)

            trip.operation, trip.submitted = operation, time.perf_counter()
            return submit(operation, listen, *rest)

        async def side() -> dict[str, list[float]]:
            trips.clear()
            exchanges = await driver.drive(agent, run.pick(50, 3), PAUSE)
            parts = defaultdict(list)
            for (before, after), trip in zip(pairwise(exchanges), trips, strict=True):
                for name, seconds in _cut(before.answered, trip, after.asked).items():
                    parts[name].append(seconds)
            return parts

        with patch.object(box.operations, "submit", watched):
            async with Agent(driver.model, sandbox=box, store=store) as agent:
                await run.compare({"Bash call": side}, 8, of="A turn, 10 ms model")


def _cut(responded: float, trip: _Trip, asked: float) -> dict[str, float]:
    spawn = trip.updates[-1].result.command.duration_seconds
    # Encoding happens inside gRPC's calls, so it is timed by doing it again to the same messages.
    with Stopwatch() as encoding:
        for message in (trip.operation, *trip.updates):
            type(message).FromString(message.SerializeToString())
    return {
        "translate": trip.committing - responded,
        "commit": trip.submitted - trip.committing,
        "encode": encoding.seconds,
        "wire": trip.heard - trip.submitted - spawn - encoding.seconds,
        "spawn": spawn,
        "return": asked - trip.heard,
        "whole": asked - responded,
    }


class _Store(SqliteStore):
    def __init__(self, trips: list[_Trip]) -> None:
        super().__init__()
        self._trips = trips

    @asynccontextmanager
    async def write(self, session_id: str) -> AsyncIterator[SessionWriter]:
        async with super().write(session_id) as writer:
            yield _Writer(writer, self._trips)


@dataclass
class _Writer:
    inner: SessionWriter
    trips: list[_Trip]

    async def append(self, items: Sequence[Item], summary: Summary) -> None:
        if any(isinstance(item, Responded) and item.statuses for item in items):
            self.trips.append(_Trip(time.perf_counter()))
        await self.inner.append(items, summary)

    async def mail(self, start: int, *, wait: bool = False) -> Sequence[Input]:
        return await self.inner.mail(start, wait=wait)
