"""What can be said to a session from outside. The sender gives each input an id, and may repeat it."""

import uuid
from typing import Annotated, Literal

from pydantic import Field

from harness.llm.types import Frozen


class _Input(Frozen):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex, min_length=1, max_length=256)


class Say(_Input):
    """A user's message. It cancels a request in flight; tools run on."""

    kind: Literal["say"] = "say"
    text: str = Field(pattern=r"\S")


class Stop(_Input):
    """Ends the run: now, cancelling what is running, or once that has ended. No new turn starts."""

    kind: Literal["stop"] = "stop"
    when: Literal["now", "idle"] = "now"


class CancelCall(_Input):
    kind: Literal["cancel_call"] = "cancel_call"
    call_id: str


class Crash(_Input):
    """What recovery found: the last coordinator, or a boot of the sandbox, has ended."""

    kind: Literal["crash"] = "crash"
    of: Literal["coordinator", "sandbox"]
    text: str = ""
    """For the model, at its next turn. Empty if nothing changed for it."""


Input = Annotated[Say | Stop | CancelCall | Crash, Field(discriminator="kind")]
