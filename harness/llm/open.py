"""`open_adapter`: creates the adapter for a model named as WIRE:NAME."""

from harness.errors import UsageError
from harness.llm import vendors
from harness.llm.adapter import ModelInfo
from harness.llm.catalog import reads_only_text
from harness.llm.dialect import initial_dialect
from harness.llm.endpoint import ModelEndpoint, first_variable
from harness.llm.gate import RateGate
from harness.llm.provider import ProviderAdapter
from harness.llm.retries import RetryPolicy
from harness.llm.wires.chat import ChatWire
from harness.llm.wires.messages import MessagesWire
from harness.llm.wires.responses import ResponsesWire
from harness.llm.wires.wire import Wire

WIRES: dict[str, tuple[type[Wire], vendors.Vendor]] = {
    "anthropic": (MessagesWire, vendors.ANTHROPIC),
    "openai": (ResponsesWire, vendors.OPENAI),
    "openai-chat": (ChatWire, vendors.OPENAI),
    "bedrock": (MessagesWire, vendors.BEDROCK_ANTHROPIC),
    "bedrock-openai": (ResponsesWire, vendors.BEDROCK_OPENAI),
    "vertex": (MessagesWire, vendors.VERTEX_ANTHROPIC),
    "vertex-chat": (ChatWire, vendors.VERTEX_OPENAI),
    "azure": (ResponsesWire, vendors.AZURE_OPENAI),
    "azure-chat": (ChatWire, vendors.AZURE_OPENAI),
    "azure-anthropic": (MessagesWire, vendors.AZURE_ANTHROPIC),
}


def url_in_environment(spec: str) -> str | None:
    """Return the base URL that the SDK's environment variable sets for this model, if any."""
    found = WIRES.get(spec.strip().partition(":")[0])
    return (first_variable(found[1].url_variable) or None) if found else None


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
    retries: int | None = None,
    backoff: float = 0.5,
    idle_timeout: float = 600,
    load: bool = True,
) -> ProviderAdapter:
    """Create the adapter for a model. Close it with `aclose`.

    It returns at once, having checked all that can be checked offline, and loads the SDK in the background.

    Args:
        spec: The model, as WIRE:NAME, such as `anthropic:claude-sonnet-4-6`.
        base_url: The server. By default the SDK's environment variable, or else the provider's own API.
        api_key: By default, the SDK's environment variable.
        effort: The reasoning effort, such as `low` or `high`. By default the provider decides.
        context_window: In tokens. By default it comes from the price data.
        max_output_tokens: The most in one reply, thinking included.
        sees_images: Whether the model takes pictures. By default it is judged from the name.
        gate: A `RateGate` to share with other adapters.
        retries: The most retries of one request. By default an outage is waited out for about an hour.
        backoff: The first wait between attempts, in seconds.
        idle_timeout: How many seconds an attempt may send only keep-alives.
        load: If false, the SDK is not loaded until the adapter's `load`, or its first use.

    Raises:
        UsageError: An argument is invalid.
        ModelAccessError: A key, a package extra or a cloud's location is missing.
    """
    wire_name, _, model = spec.strip().partition(":")
    if wire_name not in WIRES or not model or not model.isprintable():
        raise UsageError(f"Name the model as WIRE:NAME, not {spec!r}. The wires are {', '.join(WIRES)}.")
    wire, vendor = WIRES[wire_name]
    if effort is not None and effort not in wire.efforts:
        raise UsageError(f"The effort for {wire_name} is one of {', '.join(wire.efforts)}, not {effort!r}.")
    for what, tokens in (("context window", context_window), ("output limit", max_output_tokens)):
        if tokens is not None and tokens < 1:
            raise UsageError(f"The {what} is a positive number of tokens, not {tokens}.")
    if (retries or 0) < 0 or not backoff >= 0 or not idle_timeout > 0:
        raise UsageError("retries and backoff must be 0 or more, and idle_timeout above 0.")
    name = f"{wire_name}:{model}"
    endpoint = ModelEndpoint.find(vendor, base_url, api_key)
    if sees_images is None:
        sees_images = not reads_only_text(model)
    info = ModelInfo(name, context_window, sees_images)
    configured = wire(info, endpoint, effort, max_output_tokens, initial_dialect(name))
    adapter = ProviderAdapter(configured, gate or RateGate(), RetryPolicy(retries, backoff, idle_timeout))
    if load:
        adapter.load()
    return adapter
