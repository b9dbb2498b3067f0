"""A batch's models: one adapter for each, one rate gate for all, and one account of what they cost."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from harness.batch.task import Task
from harness.llm.adapter import ModelAdapter, ModelInfo, Progress
from harness.llm.gate import RateGate
from harness.llm.open import open_adapter
from harness.llm.types import Request, Response


class Models:
    def __init__(self) -> None:
        self._gate = RateGate()
        self._opened: dict[object, ModelAdapter] = {}

    def of(self, task: Task) -> ModelAdapter:
        if not isinstance(task.model, str):
            return task.model
        options = task.options
        base_url, effort = options.get("base_url"), options.get("effort")
        window = options.get("context_window")
        key = task.model, base_url, effort, window
        if key not in self._opened:
            self._opened[key] = open_adapter(
                task.model, base_url=base_url, effort=effort, context_window=window, gate=self._gate
            )
        return self._opened[key]

    async def aclose(self) -> None:
        while self._opened:
            await self._opened.popitem()[1].aclose()


class Account:
    """Keeps the total near its cap, however many requests are out at once.

    A request's cost is known only afterwards. So each that is out counts as the dearest one so far, and a
    new one waits while those could reach the cap.
    """

    def __init__(self, cap: float | None) -> None:
        self.cap = cap
        self.spent = 0.0
        self._dearest: float | None = None
        self._out = 0
        self._settled = asyncio.Event()

    @property
    def used_up(self) -> bool:
        # Ten times 0.1 is a hair under 1.
        return self.cap is not None and (self.spent >= self.cap or math.isclose(self.spent, self.cap))

    async def admit(self) -> bool:
        """Wait until a request may go out, which must then be settled. False if none may."""
        while self._out and self.cap is not None and not self.used_up:
            if self._dearest is not None and self.spent + self._out * self._dearest < self.cap:
                break
            self._settled.clear()
            await self._settled.wait()
        if self.used_up:
            return False
        self._out += 1
        return True

    def settle(self, response: Response | None) -> None:
        self._out -= 1
        if response is not None:
            self.spent += response.cost or 0
            self._dearest = max(self._dearest or 0, response.cost or 0)
        self._settled.set()


@dataclass(frozen=True, slots=True)
class Metered:
    """One session's way to its model. When the account is used up, it stops the session."""

    model: ModelAdapter
    account: Account
    stop: Callable[[], Awaitable[None]]

    @property
    def info(self) -> ModelInfo:
        return self.model.info

    async def complete(self, request: Request, progress: Progress) -> Response:
        if not await self.account.admit():
            await self.stop()
            await anyio.sleep_forever()  # The stop cancels this request.
        response = None
        try:
            response = await self.model.complete(request, progress)
            return response
        finally:
            self.account.settle(response)

    async def aclose(self) -> None:
        """The model is shared, and its owner closes it."""
