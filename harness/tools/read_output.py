"""The ReadOutput tool, which shows an output that was dropped from the context again."""

from collections.abc import Sequence

from harness.llm.types import ToolSchema
from harness.tools.output import text_output
from harness.tools.translator import Arguments, Invalid, Plan, ToolOutput
from sandbox_agent.state import OperationState


class ReadOutput:
    """Returns an earlier output from the session's history, so it also works in a fork or a new sandbox."""

    def __init__(self, schema: ToolSchema, outputs: Sequence[str]) -> None:
        """`outputs` is the session's own list, which grows. The first has the number 1."""
        self.schema = schema
        self._outputs = outputs

    def translate(self, arguments: Arguments) -> Plan | Invalid:
        """Check the number. The plan has no operations."""
        number = arguments.get("number")
        if type(number) is not int or not 1 <= number <= len(self._outputs):
            return Invalid("`number` must be the integer in the note that stands in the output's place.")
        return Plan(f"output {number}", ())

    def format(self, arguments: Arguments, states: Sequence[OperationState]) -> ToolOutput:
        """Return the output as the model first saw it."""
        number = arguments["number"]
        assert isinstance(number, int)
        return text_output(self._outputs[number - 1])
