"""A base for tools that run in the host's own process, so that their keys stay out of the sandbox."""

import json
from abc import abstractmethod
from collections.abc import Sequence

from harness.text import clean
from harness.tools.base import P, Tool
from harness.tools.output import text_output, unfinished_output
from harness.tools.translator import DEFAULT_WAIT, ON_HOST, Arguments, Invalid, Plan, ToolOutput
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire

_KEPT_BYTES = 8000
"""Of each end of a long answer."""
_UNKNOWN_OUTCOME = "It may have run in whole, in part or not at all. Check its effects before you repeat it."


class ToolError(Exception):
    """Raise it in `HostTool.run` to fail the call. The model reads its message."""


class HostTool(Tool[P]):
    """A tool whose work is an async function on the host. Set the three attributes and write `run`.

    A call is stored before `run` begins, and runs at most once. If the host crashes before its result is
    stored, the model is told that the outcome is unknown.
    """

    wait: float = DEFAULT_WAIT
    """Seconds after which the model is told that the call is still running."""

    @abstractmethod
    async def run(self, arguments: P) -> str:
        """Do the work, on the session's event loop. It is cancelled when its call is.

        Args:
            arguments: The model's, checked against `parameters`. They are untrusted.

        Returns:
            The answer for the model. Of a long one, the first and last 8,000 bytes are kept.

        Raises:
            ToolError: To give the model an error. Of any other exception it learns only the type.
        """

    def title(self, arguments: P) -> str:
        """What a call does, for people to read."""
        return arguments.model_dump_json()

    def plan(self, arguments: P) -> Plan | Invalid:
        """One operation, for the host."""
        command = wire.Command(script=self.name, head_bytes=_KEPT_BYTES, tail_bytes=_KEPT_BYTES)
        return Plan(self.title(arguments), [wire.Operation(boot_id=ON_HOST, command=command)], self.wait)

    def translate(self, arguments: Arguments) -> Plan | Invalid:
        """As `Tool.translate`. The operation carries the arguments as the model wrote them."""
        plan = super().translate(arguments)
        for operation in plan.operations if isinstance(plan, Plan) else ():
            operation.input = json.dumps(arguments).encode()
        return plan

    async def execute(self, operation: wire.Operation) -> str:
        """Call `run` with the arguments of an operation that this tool planned."""
        return await self.run(self._parse(json.loads(operation.input)))

    def report(self, arguments: P, states: Sequence[OperationState]) -> ToolOutput:
        """What `run` returned, or why it gave no answer."""
        (state,) = states
        result, output = state.result, state.stdout
        if result is not None and result.HasField("command"):
            gap = f"\n[... {output.dropped:,} bytes omitted ...]\n".encode() if output.dropped else b""
            text = clean((output.head + gap + output.tail).decode(errors="ignore"))
            return text_output(text, is_error=bool(result.command.exit_code))
        match result and result.failure.kind:
            case wire.FAILURE_KIND_INTERRUPTED:
                why = "Interrupted, outcome unknown: the host stopped under this call."
            case wire.FAILURE_KIND_CANCELLED:
                why = "Cancelled."
            case _:
                return unfinished_output(state)
        return text_output(f"{why} {_UNKNOWN_OUTCOME}", is_error=True)
