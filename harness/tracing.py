"""Finds the program's OpenTelemetry tracer and traces operations. It never imports that library first."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from sandbox_agent.manager import Detach, Listener
from sandbox_agent.wire import sandbox_pb2 as wire

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


def active_tracer() -> "Tracer | None":
    """Farhand's tracer, or None unless the program has set a tracer provider."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider.get_tracer("farhand")


def traced(
    tracer: "Tracer", operation: wire.Operation, listener: Listener, submit: Callable[[Listener], Detach]
) -> Detach:
    """Submit an operation within a span. The span holds no command, path or output."""
    from opentelemetry.trace import StatusCode

    name = f"operation {operation.WhichOneof('kind')}"
    span = tracer.start_span(name, attributes={"farhand.operation.id": operation.id})

    def listen(update: wire.Update) -> None:
        if update.HasField("result"):
            result = update.result
            if result.HasField("failure"):
                span.set_status(StatusCode.ERROR, wire.FailureKind.Name(result.failure.kind))
            elif result.command.HasField("exit_code"):
                span.set_attribute("process.exit.code", result.command.exit_code)
            span.end()
        listener(update)

    detach = submit(listen)

    def end_and_detach() -> None:
        if span.is_recording():
            span.end()
        detach()

    return end_and_detach
