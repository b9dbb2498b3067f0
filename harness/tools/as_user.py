"""`AsUser`: runs a tool's operations as a given user in the sandbox."""

from collections.abc import Sequence

from harness.llm.types import ToolSchema
from harness.tools.translator import Arguments, Invalid, Plan, ToolOutput, Translator
from sandbox_agent.state import OperationState


class AsUser:
    """Wraps `tool` so that its operations run as `user`, unless they name a user themselves."""

    def __init__(self, tool: Translator, user: str) -> None:
        self._tool = tool
        self._user = user

    @property
    def schema(self) -> ToolSchema:
        """The wrapped tool's schema."""
        return self._tool.schema

    def translate(self, arguments: Arguments) -> Plan | Invalid:
        """Return the wrapped tool's plan, with the user set on each operation."""
        plan = self._tool.translate(arguments)
        for operation in plan.operations if isinstance(plan, Plan) else ():
            operation.user = operation.user or self._user
        return plan

    def format(self, arguments: Arguments, states: Sequence[OperationState]) -> ToolOutput:
        """Return the wrapped tool's output."""
        return self._tool.format(arguments, states)
