"""Finds the program's OpenTelemetry tracer, without importing OpenTelemetry if the program has not."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


def active_tracer() -> "Tracer | None":
    """Farhand's tracer, or None unless the program has set a tracer provider."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider.get_tracer("farhand")
