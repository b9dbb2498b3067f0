"""What the coordinator needs from a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from harness.llm.types import Request, Response


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    """WIRE:NAME."""
    context_window: int | None = None
    sees_images: bool = True
    priced: bool = False
    """Whether its responses come with a cost."""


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


Progress = Callable[[Delta | Retry], None]


class ModelAdapter(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    async def complete(self, request: Request, progress: Progress) -> Response:
        """Get one whole response that has text or a call, retrying what is worth it.

        Raises a `ModelError`, whose class says what to do next. Cancelling closes the connection.
        """

    async def aclose(self) -> None: ...
