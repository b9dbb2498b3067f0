"""What the coordinator needs from a model."""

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
        """What `usage` costs at these rates."""
        fresh = usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens
        return (
            fresh * self.input
            + usage.cache_write_tokens * self.cache_write
            + usage.cache_read_tokens * self.cache_read
            + usage.output_tokens * self.output
        )


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    """WIRE:NAME."""
    context_window: int | None = None
    sees_images: bool = True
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
    """The attempt failed, its deltas are void, and another follows."""

    reason: str
    delay: float


@dataclass(frozen=True, slots=True)
class Billed:
    """An attempt that was paid for, and is not the response: it failed, broke off or was cancelled.

    Tokens that the provider did not report are estimated from the request and from what was streamed.
    """

    usage: Usage
    cost: float | None = None
    """In US dollars; None if the model's price is not known."""


Progress = Callable[[Delta | Retry | Billed], None]
"""Called synchronously. An exception that it raises ends the retries, and propagates from `complete`."""


class ModelAdapter(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    async def complete(self, request: Request, progress: Progress) -> Response:
        """Get one whole response, which may be empty, retrying what is worth it.

        The response's usage and cost are its own. Every other attempt that was paid for is reported to
        `progress` as one `Billed`, before its `Retry`, its error or its cancellation.

        Raises a `ModelError`, whose class says what to do next. Cancelling closes the connection.
        """

    async def aclose(self) -> None: ...
