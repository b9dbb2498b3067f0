"""Shares model adapters among a batch's tasks, and keeps their total cost under the batch's cap."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import anyio

from harness.batch.task import Task
from harness.llm.adapter import BilledAttempt, Delta, ModelAdapter, ModelInfo, Progress, Retry
from harness.llm.estimate import message_tokens, request_tokens
from harness.llm.gate import RateGate, wait_listener
from harness.llm.open import open_adapter
from harness.llm.types import Request, Response, Usage

_MODEL_OPTIONS = ("base_url", "effort", "context_window", "max_output_tokens")


class AdapterPool:
    """Opens one adapter for each model and set of options. All of them share one rate gate."""

    def __init__(self) -> None:
        self._gate = RateGate()
        self._opened: dict[object, ModelAdapter] = {}

    def of(self, task: Task) -> ModelAdapter:
        """The task's own adapter, or the shared one for the model that it names."""
        if not isinstance(task.model, str):
            return task.model
        options: dict[str, Any] = {name: task.options.get(name) for name in _MODEL_OPTIONS}
        key = task.model, *options.values()
        if key not in self._opened:
            self._opened[key] = open_adapter(task.model, gate=self._gate, **options)
        return self._opened[key]

    async def aclose(self) -> None:
        """Close the adapters that were opened here."""
        while self._opened:
            await self._opened.popitem()[1].aclose()


class CostAccount:
    """Keeps the total cost near its cap, however many requests are pending at once.

    A request's cost is known only afterwards. So each pending one counts as the costliest attempt so far, and
    a new one waits while those could reach the cap. Once it is reached, only requests in flight go on: those
    that wait to retry, or wait at a rate gate, are cancelled.
    """

    def __init__(self, cap: float | None) -> None:
        self.cap = cap
        self.spent = 0.0
        self._highest_cost: float | None = None
        self._pending: dict[anyio.CancelScope, float] = {}
        """The admitted requests, each with the time until which it is sure not to be in flight."""
        self._changed = asyncio.Event()

    @property
    def used_up(self) -> bool:
        """Whether the cap is reached."""
        # Ten times 0.1 is a hair under 1.
        return self.cap is not None and (self.spent >= self.cap or math.isclose(self.spent, self.cap))

    async def admit(self, request: anyio.CancelScope) -> bool:
        """Wait until a request may be sent, after which it must be released. False if the cap is reached."""
        while self._pending and self.cap is not None and not self.used_up:
            if (
                self._highest_cost is not None
                and self.spent + len(self._pending) * self._highest_cost < self.cap
            ):
                break
            self._changed.clear()
            await self._changed.wait()
        if self.used_up:
            return False
        self._pending[request] = -math.inf
        return True

    def charge(self, cost: float) -> None:
        """Add one attempt's cost. If that uses up the account, cancel the requests that are not in flight."""
        self.spent += cost
        self._highest_cost = max(self._highest_cost or 0, cost)
        self._changed.set()
        if self.used_up:
            for request, held_until in self._pending.items():
                if anyio.current_time() < held_until:
                    request.cancel()

    def hold(self, request: anyio.CancelScope, delay: float) -> None:
        """Note that a request will not be sent for `delay` seconds. Cancel it if the account is used up."""
        self._pending[request] = anyio.current_time() + delay
        if self.used_up:
            request.cancel()

    def release(self, request: anyio.CancelScope) -> None:
        """Note that an admitted request has ended."""
        del self._pending[request]
        self._changed.set()


@dataclass(frozen=True, slots=True)
class MeteredModel:
    """One session's `ModelAdapter`, which charges the account and stops the session at the cap."""

    model: ModelAdapter
    account: CostAccount
    stop: Callable[[], Awaitable[None]]

    @property
    def info(self) -> ModelInfo:
        return self.model.info

    async def complete(self, request: Request, progress: Progress) -> Response:
        def metered(event: Delta | Retry | BilledAttempt) -> None:
            if isinstance(event, BilledAttempt):
                self.account.charge(event.cost or 0)
            elif isinstance(event, Retry):
                self.account.hold(scope, event.delay)
            progress(event)

        with anyio.CancelScope() as scope:
            if await self.account.admit(scope):
                token = wait_listener.set(lambda waits: self.account.hold(scope, math.inf if waits else 0))
                try:
                    response = await self.model.complete(request, metered)
                    self.account.charge(self._cost(request, response))
                    return response
                finally:
                    wait_listener.reset(token)
                    self.account.release(scope)
        await self.stop()
        return await asyncio.Future[Response]()  # The stop cancels this request.

    async def aclose(self) -> None:
        """Do nothing: the model is shared, and its owner closes it."""

    def _cost(self, request: Request, response: Response) -> float:
        # A server that reports no usage must not make the cap endless.
        if response.cost is None and self.info.prices:
            output = message_tokens([response.message])
            return self.info.prices.cost(Usage(input_tokens=request_tokens(request), output_tokens=output))
        return response.cost or 0
