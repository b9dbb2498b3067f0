"""OpenTelemetry, through its API alone, at no cost to a program that does not use it."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from opentelemetry.trace import Tracer


def active_tracer() -> "Tracer | None":
    """None unless the program has set a tracer provider, which it cannot do without importing the API."""
    if "opentelemetry.trace" not in sys.modules:
        return None
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    return None if isinstance(provider, trace.ProxyTracerProvider) else provider.get_tracer("farhand")
