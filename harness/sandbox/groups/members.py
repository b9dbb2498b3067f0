"""`Members`: the handles on a group's services, which start in order and close as one."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, TypeVar, get_args

from harness.errors import HarnessError
from harness.images.progress import OnProgress, Progress, silent
from harness.sandbox.errors import MainProcessError, SandboxLostError, ServiceError
from harness.sandbox.ticket import Condition, ServiceRecord, Ticket
from sandbox_agent.shared.tasks import together

if TYPE_CHECKING:
    from harness.sandbox.groups.description import Group
    from harness.sandbox.sandbox import Sandbox

logger = logging.getLogger(__name__)

T = TypeVar("T")

_HEAD_START_SECONDS = 0.5
"""A service counts as started once it is ready, or after this long. Many files rely on the time that Docker
takes to start the next container, which here has booted already."""


class Members:
    """The services of one group, as far as they are connected.

    Attributes:
        main: The name of the service that has the group's id.
        records: What the group's ticket says of each service.
        boxes: A handle on each.
    """

    def __init__(self, main: str, records: Mapping[str, ServiceRecord]) -> None:
        self.main = main
        self.records = dict(records)
        self.boxes: dict[str, Sandbox] = {}
        self.held: Callable[[], Awaitable[None]] | None = None
        """The rest of the start, while the group waits for its workspace."""
        self.group: Group | None = None
        """What was started, if this process started it."""
        self._connected = {name: asyncio.Event() for name in records}

    def recorded_in(self, ticket: Ticket) -> Ticket:
        """Return the main service's ticket as that of the group."""
        return ticket.model_copy(update={"main": self.main, "services": dict(self.records)})

    async def connect(self, open_one: Callable[[str], Awaitable[Sandbox | None]]) -> None:
        """Get all the handles at once. One that shares another's network stack waits for that one."""

        async def connect_one(name: str, record: ServiceRecord) -> None:
            if record.network_of:
                await self._connected[record.network_of].wait()
            if box := await open_one(name):
                self.boxes[name] = box
                self.records[name] = record.model_copy(update={"boot_id": box.operations.boot_id})
            self._connected[name].set()

        await together(*(connect_one(name, record) for name, record in self.records.items()))

    async def run_entrypoints(
        self, after_start: Callable[[str], Awaitable[None]] | None = None, progress: OnProgress = silent
    ) -> None:
        """Start each main process as soon as its dependencies allow, and wait until all are ready.

        Raises:
            ServiceError: One failed, or became unhealthy.
        """
        reached = {(name, state): asyncio.Event() for name in self.boxes for state in get_args(Condition)}
        awaited = {pair for record in self.records.values() for pair in record.depends_on.items()}

        def report() -> None:
            left = [name for name in self.boxes if not reached[name, "healthy"].is_set()]
            total = len(self.boxes)
            progress(Progress("Waiting for the services", total - len(left), total, ", ".join(left)))

        async def run(name: str) -> None:
            for pair in self.records[name].depends_on.items():
                if pair in reached:
                    await reached[pair].wait()
            main = self.boxes[name].main
            await main.start()
            if after_start:
                await after_start(name)
            asyncio.get_running_loop().call_later(_HEAD_START_SECONDS, reached[name, "started"].set)
            if (name, "completed") in awaited:
                await main.wait()
            status = await _as_service(name, main.ready())
            if (name, "healthy") in awaited and status.health != "healthy":
                why = "it has no health check" if status.health == "none" else "it has exited"
                raise ServiceError(name, f"Another waits for it to be healthy, but {why}.")
            for state in get_args(Condition):
                reached[name, state].set()
            report()

        report()
        await together(*map(run, self.boxes))
        # One that seemed ready may have failed while the others started.
        await together(*(_as_service(name, box.main.check()) for name, box in self.boxes.items()))

    async def rerun_entrypoints(self, progress: OnProgress) -> None:
        """Do as `run_entrypoints` after a restart. If one fails, that is logged and the rest still start."""
        try:
            await self.run_entrypoints(progress=progress)
        except ServiceError as error:
            logger.warning("%s", error)
            await together(*(box.main.start() for box in self.boxes.values()))

    async def stop_companions(self) -> None:
        """End every main process, each after those that depend on it, and then stop the companions."""
        stopped = {name: asyncio.Event() for name in self.records}

        async def stop(name: str) -> None:
            for other, record in self.records.items():
                if name in record.depends_on:
                    await stopped[other].wait()
            if name in self.boxes:
                with suppress(HarnessError):
                    await self.boxes[name].main.stop()
            stopped[name].set()

        await together(*map(stop, self.records))
        await self.close_companions(lambda box: box.stop())

    async def close_companions(self, close: Callable[[Sandbox], Awaitable[None]]) -> None:
        """Close every handle but the main one. If that fails for one, the others are still closed."""
        closing = (close(box) for name, box in self.boxes.items() if name != self.main)
        for outcome in await asyncio.gather(*closing, return_exceptions=True):
            if outcome:
                raise outcome

    async def detach_all(self) -> None:
        """Close every handle, after a start or an attach that failed."""
        await asyncio.gather(*(box.detach() for box in self.boxes.values()), return_exceptions=True)


async def _as_service(name: str, waiting: Awaitable[T]) -> T:
    try:
        return await waiting
    except (MainProcessError, SandboxLostError) as error:
        raise ServiceError(name, str(error)) from error
