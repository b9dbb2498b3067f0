"""Turns a run's events into spans. They carry ids, names and counts, and no text of the conversation."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from harness.agent.broadcast import Broadcast
from harness.session import events
from harness.tracing import active_tracer

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer


@contextmanager
def traced_run(broadcast: Broadcast, session_id: str, model: str) -> Iterator[None]:
    """A span for the block, and inside it one for each turn and each call."""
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

    def observe(self, event: events.Event) -> None:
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
