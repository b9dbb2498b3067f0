"""Throttles the requests of many sessions together when a provider reports a rate limit."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar

import anyio
import anyio.lowlevel

wait_listener: ContextVar[Callable[[bool], None]] = ContextVar("wait_listener", default=lambda waiting: None)
"""Called with True when this context's request begins to wait at a gate, and False just before it is sent."""


class RateGate:
    """An adaptive limit on concurrent model requests. There is no limit until the first rate-limit error.

    A rate-limit error pauses all requests for as long as the provider asks, and halves how many may be in
    flight, so that they do not all rush back together. Each success raises that number a little. Sessions
    that share an adapter share its gate; pass one gate to several adapters that draw on one quota.
    """

    def __init__(self) -> None:
        self.served = 0
        """How many requests have succeeded."""
        self._paused_until = -math.inf
        self._concurrency = math.inf
        self._slots = anyio.CapacityLimiter(math.inf)

    @asynccontextmanager
    async def place(self) -> AsyncIterator[None]:
        """Wait until a request may be sent, and hold its slot for the length of the block."""
        listener = wait_listener.get()
        listener(True)
        while True:
            if self._is_paused():
                await anyio.sleep_until(self._paused_until)
            async with self._slots:
                if not self._is_paused():
                    listener(False)
                    await anyio.lowlevel.checkpoint_if_cancelled()  # The listener may have cancelled it.
                    yield
                    return

    def limited(self, delay: float) -> None:
        """Report a rate-limit error, from inside `place`. All requests pause for `delay` seconds."""
        # Requests in flight together are refused together, which should halve the limit only once.
        if not self._is_paused():
            self._resize(min(self._concurrency, self._slots.borrowed_tokens) / 2)
        self._paused_until = max(self._paused_until, anyio.current_time() + delay)

    def succeeded(self) -> None:
        """Report a successful request."""
        self.served += 1
        if self._concurrency != math.inf:
            self._resize(self._concurrency + 0.25)

    def _is_paused(self) -> bool:
        return anyio.current_time() < self._paused_until

    def _resize(self, width: float) -> None:
        self._concurrency = max(width, 1)
        self._slots.total_tokens = int(self._concurrency)
