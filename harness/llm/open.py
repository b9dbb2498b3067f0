"""From a model's name to an adapter."""

import os

from harness.errors import UsageError
from harness.llm.adapter import ModelInfo
from harness.llm.catalog import reads_only_text
from harness.llm.endpoint import Endpoint
from harness.llm.gate import RateGate
from harness.llm.provider import ProviderAdapter
from harness.llm.wires.chat import ChatWire
from harness.llm.wires.messages import MessagesWire
from harness.llm.wires.responses import ResponsesWire
from harness.llm.wires.wire import Options, Wire

WIRES: dict[str, type[Wire]] = {"anthropic": MessagesWire, "openai": ResponsesWire, "openai-chat": ChatWire}


def url_in_environment(spec: str) -> str | None:
    """The endpoint that the SDK's own variable names for this model, if any."""
    wire = WIRES.get(spec.strip().partition(":")[0])
    return (os.environ.get(wire.vendor.url_variable) or None) if wire else None


def open_adapter(
    spec: str,
    *,
    base_url: str | None = None,
    api_key: str | None = None,
    effort: str | None = None,
    context_window: int | None = None,
    max_output_tokens: int | None = None,
    sees_images: bool | None = None,
    gate: RateGate | None = None,
    retries: int = 3,
    backoff: float = 0.5,
    load: bool = True,
) -> ProviderAdapter:
    """Make the adapter for `WIRE:NAME`. Close it with `aclose`.

    It returns at once, having checked all that can be checked offline, and loads the SDK in the background.
    With `load=False`, that waits for the adapter's `load`, or its first use.
    The URL and the key default to the SDK's usual variables. `backoff` is the first wait between attempts,
    in seconds. Raises `UsageError`, or `ModelAccessError` if the key is missing.
    """
    wire_name, _, model = spec.strip().partition(":")
    wire = WIRES.get(wire_name)
    if wire is None or not model or not model.isprintable():
        raise UsageError(f"Name the model as WIRE:NAME, not {spec!r}. The wires are {', '.join(WIRES)}.")
    if effort is not None and effort not in wire.efforts:
        raise UsageError(f"The effort for {wire_name} is one of {', '.join(wire.efforts)}, not {effort!r}.")
    for what, tokens in (("context window", context_window), ("output limit", max_output_tokens)):
        if tokens is not None and tokens < 1:
            raise UsageError(f"The {what} is a positive number of tokens, not {tokens}.")
    endpoint = Endpoint.find(wire.vendor, base_url, api_key)
    if sees_images is None:
        sees_images = not reads_only_text(model)
    adapter = ProviderAdapter(
        wire(Options(model, endpoint, effort, context_window, max_output_tokens)),
        ModelInfo(f"{wire_name}:{model}", context_window, sees_images),
        gate or RateGate(),
        retries,
        backoff,
    )
    if load:
        adapter.load()
    return adapter
