"""Sends requests to a real model provider, with retries, rate limiting, billing and API dialect fallback."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import anyio

from harness.concurrency import in_thread
from harness.llm.adapter import BilledAttempt, ModelInfo, Progress, Retry
from harness.llm.attempt import Attempt
from harness.llm.catalog import CatalogEntry, look_up
from harness.llm.connection import Connection
from harness.llm.dialect import corrected_dialect
from harness.llm.estimate import leaves
from harness.llm.failures import AttemptError, final_error, rule_for
from harness.llm.gate import RateGate
from harness.llm.retries import FailureKind, RetryCounter, RetryPolicy
from harness.llm.types import PictureContent, Request, Response, Usage
from harness.llm.wires.wire import Wire


class _Loading(NamedTuple):
    listing: Future[CatalogEntry]
    connection: Future[Connection]


class ProviderAdapter:
    """A `ModelAdapter` that any number of sessions on one event loop can share."""

    def __init__(self, wire: Wire, gate: RateGate, policy: RetryPolicy) -> None:
        self._wire = wire
        self._gate = gate
        self._policy = policy
        self._has_connected = False
        self._successes = 0
        self._loading: _Loading | None = None

    def load(self) -> _Loading:
        """Start importing the price data and the SDK in a background thread, if that has not begun."""
        if self._loading is None:
            loader = ThreadPoolExecutor(1, "farhand-model")
            listing = loader.submit(look_up, self._wire.model, self._wire.endpoint)
            self._loading = _Loading(listing, loader.submit(Connection, self._wire.endpoint))
            loader.shutdown(wait=False)
        return self._loading

    @cached_property
    def info(self) -> ModelInfo:
        """The model's name, context window and prices. The first use waits for the price data."""
        listing = self.load().listing.result()
        window = self._wire.info.context_window or listing.context_window
        priced = listing.price is not None
        return replace(self._wire.info, context_window=window, priced=priced, prices=listing.prices)

    async def complete(self, request: Request, progress: Progress) -> Response:
        """Send a request and return the whole response. See `ModelAdapter.complete`."""
        retries, served, answers = RetryCounter(self._policy), self._gate.served, self._successes
        while True:
            async with self._gate.place():
                wire = self._wire
                attempt = Attempt(wire, progress, retries.idle_timeout)
                try:
                    return await self._run(attempt, wire.body(request), request, progress)
                except AttemptError as error:
                    failure = error
                if not attempt.began and self._change_dialect(wire, failure, request):
                    continue
                # Outside the `except`, so that no error gets the failure as `__context__`: it may hold a key.
                kind = self._classify(failure, attempt, request, others_answered=self._successes > answers)
                # While other requests succeed, a rate limit does not use up this one's retries.
                if failure.status == 429 and self._gate.served > served:
                    retries.forget_outage()
                served, answers = self._gate.served, self._successes
                reason = failure.describe(self._wire.endpoint)
                delay = retries.delay_after(failure, kind, reason)
                if failure.status == 429:
                    self._gate.limited(delay)
            progress(Retry(reason, delay))
            await anyio.sleep(delay)

    async def aclose(self) -> None:
        """Close the adapter's connections."""
        # A client that is not made yet has no connections, so there is no need to wait for it.
        if self._loading and (connection := self._loading.connection).done() and not connection.exception():
            await connection.result().aclose()

    async def _run(self, attempt: Attempt, body: bytes, request: Request, progress: Progress) -> Response:
        """Make the attempt. If it is paid for and gives no response, report it as `BilledAttempt`."""
        connection = self.load().connection
        if not connection.done():
            await in_thread(connection.result)
        try:
            response = await attempt.run(connection.result(), body, self._wire.info.name)
        except anyio.get_cancelled_exc_class():
            with suppress(Exception):  # An error from the callback must not take the cancellation's place.
                self._bill(attempt, request, progress)
            raise
        except Exception:
            self._bill(attempt, request, progress)
            raise
        self._has_connected = True
        self._successes += 1
        self._gate.succeeded()
        cost = self._cost(response.usage) if response.usage.input_tokens else None
        return response.model_copy(update={"cost": cost})

    def _bill(self, attempt: Attempt, request: Request, progress: Progress) -> None:
        if attempt.began:
            usage = attempt.usage(request)
            progress(BilledAttempt(usage, self._cost(usage)))

    def _cost(self, usage: Usage) -> float | None:
        price = self.load().listing.result().price
        return price(usage) if price else None

    def _change_dialect(self, used: Wire, failure: AttemptError, request: Request) -> bool:
        """Switch to the dialect that a refusal asks for. Returns whether that changes the request."""
        dialect = corrected_dialect(used.dialect, failure, request, used.output_limit)
        if dialect == used.dialect:
            return False
        # Another session may have met a refusal meanwhile, and its correction must stand.
        if self._wire is used:
            self._wire = replace(used, dialect=dialect)
        return self._wire.body(request) != used.body(request)

    def _classify(
        self, failure: AttemptError, attempt: Attempt, request: Request, *, others_answered: bool
    ) -> FailureKind:
        """Classify a failure that is worth a retry. Raises the `ModelError` for one that is not.

        `others_answered` is whether any request has succeeded since this one's last attempt.
        """
        if failure.unreachable and not self._has_connected:
            # What has never worked is more likely set up wrongly than down.
            failure = replace(failure, cure="stop" if failure.cure == "wait" else "fix access")
        elif failure.unreachable:
            return "outage"
        self._has_connected |= not failure.unreachable
        pictures = self._wire.info.sees_images and any(
            isinstance(leaf, PictureContent) for leaf in leaves(request.messages)
        )
        if error := final_error(failure, self._wire.endpoint, pictures=pictures):
            raise error
        if rule_for(failure, pictures=pictures).cure == "redo":
            return "stall" if attempt.stalled else "bad reply"
        # A 500 is no outage if the server has never done better, or serves others meanwhile.
        if failure.status == 500 and (others_answered or not self._successes):
            return "broken reply"
        broke_off = failure.cure == "wait"
        if attempt.had_output or (broke_off and attempt.began and self._successes):
            return "broken reply"
        # A server that hangs up with no word, and has never done better, may not speak this wire at all.
        return "bad reply" if broke_off and not self._successes else "outage"
