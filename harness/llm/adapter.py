"""The `ModelAdapter` protocol, through which a session calls a model, and the types that it uses."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from harness.llm.types import Request, Response, Usage


@dataclass(frozen=True, slots=True)
class Prices:
    """A model's base rates, in US dollars per token. Some models charge more for a very long request."""

    input: float
    """For input that is neither read from the cache nor written to it."""
    cache_write: float
    cache_read: float
    output: float
    cache_lifetime: float = 300
    """How many seconds a cached prefix lasts after its last use."""

    def cost(self, usage: Usage) -> float:
        """Return the cost of `usage` at these rates, in US dollars."""
        fresh = usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens
        return (
            fresh * self.input
            + usage.cache_write_tokens * self.cache_write
            + usage.cache_read_tokens * self.cache_read
            + usage.output_tokens * self.output
        )


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """What a session needs to know about its model."""

    name: str
    """WIRE:NAME."""
    context_window: int | None = None
    """In tokens; None if it is not known."""
    sees_images: bool = True
    """Whether requests may contain pictures."""
    priced: bool = False
    """Whether its responses come with a cost."""
    prices: Prices | None = None
    """None if they are not known."""


@dataclass(frozen=True, slots=True)
class Delta:
    """A piece of a response that is still arriving, for display only."""

    kind: Literal["text", "thinking"]
    text: str


@dataclass(frozen=True, slots=True)
class Retry:
    """Reports that an attempt failed and will be retried after `delay` seconds. Discard its deltas."""

    reason: str
    delay: float


@dataclass(frozen=True, slots=True)
class BilledAttempt:
    """Reports an attempt that was charged for but gave no response: it failed, broke off or was cancelled.

    Tokens that the provider did not report are estimated from the request and from what was streamed.
    """

    usage: Usage
    cost: float | None = None
    """In US dollars; None if the model's price is not known."""


Progress = Callable[[Delta | Retry | BilledAttempt], None]
"""Called synchronously. An exception that it raises ends the retries, and propagates from `complete`."""


class ModelAdapter(Protocol):
    """Sends requests to a model. Implement it to support another kind of provider."""

    @property
    def info(self) -> ModelInfo:
        """The model's name, context window and prices."""

    async def complete(self, request: Request, progress: Progress) -> Response:
        """Send a request and return the whole response, retrying failures that may pass.

        Cancelling the call closes the connection.

        Args:
            request: The system prompt, tools and messages.
            progress: Called with each `Delta` and `Retry`. Every attempt that was charged for, other than
                the response, is reported as one `BilledAttempt` before its `Retry`, error or cancellation.

        Returns:
            The response, which may be empty. Its usage and cost leave out earlier attempts.

        Raises:
            ModelError: The request failed. The subclass says what to do next.
        """

    async def aclose(self) -> None:
        """Close the adapter's connections."""
