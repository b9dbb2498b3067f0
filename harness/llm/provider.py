"""The adapter for a real provider. All that the wires have in common is here, once."""

import random
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import anyio

from harness.llm.adapter import Billed, Delta, ModelInfo, Progress, Retry
from harness.llm.catalog import Listing, look_up
from harness.llm.connection import Connection
from harness.llm.errors import ContextOverflowError, ModelError
from harness.llm.failures import AttemptError, verdict
from harness.llm.gate import RateGate
from harness.llm.transcript import Transcripts
from harness.llm.types import Answer, Message, Picture, Request, Response, Usage
from harness.llm.wires.wire import Draft, Wire
from harness.text import valid_unicode

_LONGEST_WAIT = 300
_LEAST_OUTPUT_LIMIT = 1024


class _Loading(NamedTuple):
    listing: Future[Listing]
    connection: Future[Connection]


class ProviderAdapter:
    """A `ModelAdapter` that any number of sessions on one event loop can share."""

    def __init__(self, wire: Wire, given: ModelInfo, gate: RateGate, retries: int, backoff: float) -> None:
        self._wire = wire
        self._endpoint = wire.options.endpoint
        self._given = given
        self._gate = gate
        self._retries = retries
        self._backoff = backoff
        self._reached = False
        self._loading: _Loading | None = None

    def load(self) -> _Loading:
        """Begin two slow imports in a thread, unless they have begun: the prices, and the SDK."""
        if self._loading is None:
            loader = ThreadPoolExecutor(1, "farhand-model")
            listing = loader.submit(look_up, self._wire.options.model, self._endpoint)
            self._loading = _Loading(listing, loader.submit(Connection, self._endpoint))
            loader.shutdown(wait=False)
        return self._loading

    @cached_property
    def info(self) -> ModelInfo:
        listing = self.load().listing.result()
        window = self._given.context_window or listing.context_window
        priced = listing.price is not None
        return replace(self._given, context_window=window, priced=priced, prices=listing.prices)

    @cached_property
    def _transcripts(self) -> Transcripts:
        return Transcripts(self._given, self._wire.encode)

    async def complete(self, request: Request, progress: Progress) -> Response:
        transcript = self._transcripts.of(request.messages)
        body = self._wire.body(request, transcript)
        failures, served = 0, self._gate.served
        while True:
            async with self._gate.place():
                try:
                    return await self._attempt(request, body, progress)
                except AttemptError as error:
                    failure = error
                # Raised out here, an error has no hidden link to the failure, whose text may hold a key.
                if final := verdict(failure, self._endpoint, pictures=_has_pictures(transcript.messages)):
                    raise final
                # While others get through, a rate limit is a queue and not a fault.
                queued = failure.status == 429 and self._gate.served > served
                failures, served = 1 if queued else failures + 1, self._gate.served
                delay = self._delay(failure, failures)
                if failure.status == 429:
                    self._gate.limited(delay)
            progress(Retry(failure.describe(self._endpoint), delay))
            await anyio.sleep(delay)

    async def aclose(self) -> None:
        # A client that is not made yet has no connections, so there is no need to wait for it.
        if self._loading and (connection := self._loading.connection).done() and not connection.exception():
            await connection.result().aclose()

    async def _attempt(self, request: Request, body: bytes, progress: Progress) -> Response:
        connection = self.load().connection
        if not connection.done():
            await anyio.to_thread.run_sync(connection.result, abandon_on_cancel=True)
        draft = Draft()
        try:
            await connection.result().stream(self._wire.path, body, self._reader(draft, progress))
            response = draft.response(self._given.name)
            self._check(response)
        except BaseException:
            if draft.began:
                usage = draft.counted(request)
                progress(Billed(usage, self._cost(usage)))
            raise
        self._gate.succeeded()
        cost = self._cost(response.usage) if response.usage.input_tokens else None
        return response.model_copy(update={"cost": cost})

    def _cost(self, usage: Usage) -> float | None:
        price = self.load().listing.result().price
        return price(usage) if price else None

    def _reader(self, draft: Draft, progress: Progress) -> Callable[[Any], None]:
        def read(event: Any) -> None:
            self._reached = draft.began = True
            try:
                deltas = [
                    Delta(d.kind, valid_unicode(d.text)) for d in self._wire.read(event, draft) if d.text
                ]
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise AttemptError(f"it sent an event that this wire does not have ({error!r})") from None
            for delta in deltas:
                draft.shown.append(delta.text)
                progress(delta)

        return read

    def _check(self, response: Response) -> None:
        if response.stop == "finished" or response.message.text.strip() or response.message.calls:
            return
        if response.stop == "refusal":
            raise ModelError("The model declined to answer, and gave no reason. Reword the task.")
        if response.stop == "length" and response.usage.output_tokens < _LEAST_OUTPUT_LIMIT:
            raise ContextOverflowError("The request left no room in the model's window for a reply.")

    def _delay(self, failure: AttemptError, failures: int) -> float:
        """How long to wait before the next attempt. Raises if there is to be none."""
        said = failure.describe(self._endpoint)
        if failure.unreachable and not self._reached:
            raise ModelError(f"{said} Check the base URL, and that the server is running.")
        self._reached = True
        if failures > self._retries:
            raise ModelError(f"{said} Gave up after {failures} attempts; try again later.")
        if failure.retry_after is None:
            # Allowances are counted by the minute, so the waits for one must add up to about that.
            first = self._backoff * (10 if failure.status == 429 else 1)
            return min(first * 3.0 ** min(failures - 1, 10), 60) * random.uniform(1, 1.25)
        if failure.retry_after > _LONGEST_WAIT:
            raise ModelError(f"{said} It asks for a wait of {failure.retry_after:.0f} s; try again then.")
        return failure.retry_after


def _has_pictures(messages: list[Message]) -> bool:
    return any(
        isinstance(piece, Picture)
        for message in messages
        for part in message.parts
        for piece in (part.content if isinstance(part, Answer) else (part,))
    )
