"""The interface of a tool: it translates a call into operations, and their results into an answer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from pydantic import JsonValue

from harness.llm.types import PictureContent, Text, ToolSchema
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire

Arguments = Mapping[str, JsonValue]

DEFAULT_WAIT = 30.0

ON_HOST = "host:"
"""As the `boot_id` of a planned operation, it names the host as its executor. Otherwise the sandbox is."""


def runs_on_host(operation: wire.Operation) -> bool:
    """Whether the host executes the operation, and not the sandbox."""
    return operation.boot_id.startswith(ON_HOST)


@dataclass(frozen=True, slots=True)
class Plan:
    """A valid call, as work to do."""

    title: str
    """What the call does, for people and for the label of a late result: the command, say."""
    operations: Sequence[wire.Operation]
    """Run concurrently. The coordinator fills in their version, id and boot. None may be streamed."""
    wait: float = DEFAULT_WAIT
    """Seconds after which the model is told that the call is still running."""


@dataclass(frozen=True, slots=True)
class Invalid:
    """A call that cannot run."""

    reason: str
    """For the model: what is wrong, and how to put it right."""


@dataclass(frozen=True, slots=True)
class ToolOutput:
    """A call's answer, as the model reads it."""

    content: tuple[Text | PictureContent, ...]
    is_error: bool = False


class Translator(Protocol):
    """A tool. Its methods are synchronous and deterministic, and do no I/O."""

    @property
    def schema(self) -> ToolSchema:
        """The name, description and JSON schema that the model is shown."""

    def translate(self, arguments: Arguments) -> Plan | Invalid:
        """The operations that carry out a call with these arguments, or why it cannot run."""

    def format(self, arguments: Arguments, states: Sequence[OperationState]) -> ToolOutput:
        """Say how the call went, given a state for each operation of its plan.

        If one of them has no result yet, say that the call is still running.
        """
