"""Makes one attempt at a request: reads the response stream, times out a stall, and counts the tokens."""

from typing import Any

import anyio

from harness.llm.adapter import Delta, Progress
from harness.llm.connection import Connection
from harness.llm.errors import ContextOverflowError
from harness.llm.estimate import request_tokens, text_tokens
from harness.llm.failures import AttemptError
from harness.llm.types import Request, Response, Usage
from harness.llm.wires.wire import DONE, PartialResponse, Wire
from harness.text import valid_unicode

_LEAST_OUTPUT_LIMIT = 1024
_SECONDS_FOR_LAST_EVENTS = 5


class Attempt:
    """One HTTP request to a provider, and the state of its response stream."""

    def __init__(self, wire: Wire, progress: Progress, idle_timeout: float) -> None:
        self.began = False
        """Whether the provider accepted the request, and so charges for it."""
        self.stalled = False
        """Whether it timed out because the provider sent nothing but keep-alives."""
        self._ended = False
        """Whether the reply is complete, so that later errors in the stream are ignored."""
        self._wire = wire
        self._progress = progress
        self._idle_timeout = idle_timeout
        self._partial = PartialResponse()
        self._idle_scope = anyio.CancelScope()

    @property
    def had_output(self) -> bool:
        """Whether any text, thinking or call arguments were streamed."""
        return any(self._partial.streamed)

    async def run(self, connection: Connection, body: bytes, model: str) -> Response:
        """Send `body`, and return the response, with `model` as its author.

        Raises:
            AttemptError: The attempt failed.
            ContextOverflowError: The request left no room in the context window for a reply.
        """
        self._idle_scope.deadline = anyio.current_time() + self._idle_timeout
        try:
            with self._idle_scope:
                await connection.stream(self._wire.path, body, self._read)
            if self._idle_scope.cancelled_caught:
                self.stalled = True
                raise AttemptError(f"it sent nothing for {self._idle_timeout:g} s", cure="redo")
        except AttemptError as error:
            # A stall or a garbled reply comes from a server that accepted the request.
            self.began |= error.cure == "redo"
            if not self._ended:
                raise
        response = self._partial.response(model)
        self._check(response)
        return response

    def usage(self, request: Request) -> Usage:
        """The tokens to pay for: those reported, and an estimate of those that were not."""
        reported = self._partial.usage
        if self._partial.is_complete:
            return reported
        return reported.model_copy(
            update={
                "input_tokens": reported.input_tokens or request_tokens(request),
                "output_tokens": max(reported.output_tokens, text_tokens("".join(self._partial.streamed))),
            }
        )

    def _read(self, event: Any) -> None:
        try:
            keep_alive = self._wire.is_keep_alive(event)
            deltas = [Delta(d.kind, valid_unicode(d.text)) for d in self._wire.read(event, self._partial)]
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise AttemptError(
                f"it sent an event that this wire does not have ({error!r})", cure="redo"
            ) from None
        finally:
            # An error can come with usage.
            self.began |= self._partial.usage != Usage()
        if event.get("error"):
            raise AttemptError.from_body(event)
        self.began = True
        if keep_alive:
            return
        self._ended |= self._partial.is_complete or (event is DONE and self._partial.stop is not None)
        wait = min(_SECONDS_FOR_LAST_EVENTS, self._idle_timeout) if self._ended else self._idle_timeout
        self._idle_scope.deadline = anyio.current_time() + wait
        for delta in deltas:
            if delta.text:
                self._progress(delta)

    def _check(self, response: Response) -> None:
        empty = not (response.message.text.strip() or response.message.calls)
        if response.stop == "refusal" and (empty or self._partial.refusal):
            reason = self._partial.refusal or "it gave no reason"
            raise AttemptError(f"it declined to answer ({reason})", cure="stop", advice="Reword the task.")
        if self.had_output and not response.message.parts and response.stop == "finished":
            raise AttemptError("its reply lacks what it had streamed", cure="redo")
        if empty and response.stop == "length" and self._stopped_short():
            raise ContextOverflowError("The request left no room in the model's window for a reply.")

    def _stopped_short(self) -> bool:
        """Whether the usage shows that the window, and not an output limit, ended the reply."""
        if (self._wire.max_output_tokens or _LEAST_OUTPUT_LIMIT) < _LEAST_OUTPUT_LIMIT:
            return False
        least = min(_LEAST_OUTPUT_LIMIT, self._wire.output_limit or _LEAST_OUTPUT_LIMIT)
        return self._partial.is_complete and self._partial.usage.output_tokens < least
