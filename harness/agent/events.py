"""Passes a session's events to its observers and subscribers, and turns them into tracing spans."""

import asyncio
import logging
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal

from harness.coordinator.interfaces import Observer
from harness.errors import HarnessError
from harness.session import events
from harness.session.events import Event, Notice
from harness.text import valid_unicode
from harness.tracing import active_tracer

logger = logging.getLogger(__name__)

_Queue = asyncio.Queue[Event | Literal["ended", "overflowed"]]

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer


_SKIP_PROGRESS_AT = 10_000
_MOST_UNREAD = 20_000


class SlowSubscriberError(HarnessError):
    """A reader of `Agent.events` fell too far behind, and its subscription has ended."""


class Broadcast:
    """Call it with an event to pass that on. It never blocks, and an observer's exception is only logged."""

    def __init__(self, observer: Observer | None) -> None:
        self._observers = [] if observer is None else [observer]
        self._queues: weakref.WeakSet[_Queue] = weakref.WeakSet()

    def __call__(self, event: Event) -> None:
        for queue in list(self._queues):
            if queue.qsize() >= _SKIP_PROGRESS_AT and isinstance(event, events.Streamed | events.CallOutput):
                continue
            if queue.qsize() < _MOST_UNREAD:
                queue.put_nowait(event)
            else:
                self._queues.discard(queue)
                queue.put_nowait("overflowed")
        for observer in self._observers:
            try:
                observer(event)
            except Exception:
                logger.exception("An event handler raised; the session goes on")

    def notice(self, text: object, level: Literal["info", "warning"] = "info") -> None:
        """Pass on a `Notice` for the user."""
        self(Notice(at=time.time(), level=level, text=valid_unicode(str(text))))

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """Call one more observer for the length of a block."""
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)

    def subscribe(self) -> AsyncIterator[Event]:
        """The events from now until the next `end`, in a bounded queue: see `Agent.events`."""
        queue: _Queue = asyncio.Queue()
        self._queues.add(queue)

        async def read() -> AsyncIterator[Event]:
            while not isinstance(event := await queue.get(), str):
                yield event
            if event == "overflowed":
                raise SlowSubscriberError(
                    f"Events were not read, and over {_MOST_UNREAD:,} were waiting. The session went on: "
                    "`Sessions.events` has all that it stored."
                )

        return read()

    def end(self) -> None:
        """End every subscription, after the events that it has yet to read."""
        for queue in self._queues:
            queue.put_nowait("ended")
        self._queues.clear()


@contextmanager
def traced_run(broadcast: Broadcast, session_id: str, model: str) -> Iterator[None]:
    """A span for the block, and inside it one for each turn and each call. None holds a session's text."""
    if (tracer := active_tracer()) is None:
        yield
        return
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.conversation.id": session_id}
    with tracer.start_as_current_span("invoke_agent farhand", attributes=attributes) as run:
        spans = _Spans(tracer, run, model)
        try:
            with broadcast.observed_by(spans.observe):
                yield
        finally:
            spans.end_all()


class _Spans:
    def __init__(self, tracer: "Tracer", run: "Span", model: str) -> None:
        self._tracer = tracer
        self._run = run
        self._model = model
        self._turn: Span | None = None
        self._calls: dict[str, Span] = {}

    def observe(self, event: Event) -> None:
        match event:
            case events.TurnBegan():
                self._end_turn()
                self._turn = self._start("chat", self._model, {"gen_ai.request.model": self._model})
                self._turn.set_attribute("farhand.turn", event.turn)
            case events.ModelReplied(usage=usage) if self._turn is not None:
                self._turn.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
                self._turn.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
                self._end_turn()
            case events.CallBegan():
                call = {"gen_ai.tool.name": event.tool, "gen_ai.tool.call.id": event.call_id}
                self._calls[event.call_id] = self._start("execute_tool", event.tool, call)
            case events.CallFinished() if span := self._calls.pop(event.call_id, None):
                span.set_attribute("farhand.call.is_error", event.is_error)
                span.end()
            case events.RunFinished():
                self._run.set_attribute("farhand.run.status", event.status)

    def end_all(self) -> None:
        self._end_turn()
        while self._calls:
            self._calls.popitem()[1].end()

    def _start(self, operation: str, subject: str, attributes: dict[str, str]) -> "Span":
        from opentelemetry.trace import set_span_in_context

        return self._tracer.start_span(
            f"{operation} {subject}",
            set_span_in_context(self._run),
            attributes={"gen_ai.operation.name": operation, **attributes},
        )

    def _end_turn(self) -> None:
        if self._turn is not None:
            self._turn.end()
            self._turn = None
