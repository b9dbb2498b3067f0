"""Gives a tool's work to another user than the sandbox's own."""

from collections.abc import Sequence

from harness.llm.types import ToolSchema
from harness.tools.translator import Arguments, Invalid, Plan, ToolOutput, Translator
from sandbox_agent.state import OperationState


class AsUser:
    """An operation that names a user of its own keeps it."""

    def __init__(self, tool: Translator, user: str) -> None:
        self._tool = tool
        self._user = user

    @property
    def schema(self) -> ToolSchema:
        return self._tool.schema

    def translate(self, arguments: Arguments) -> Plan | Invalid:
        plan = self._tool.translate(arguments)
        for operation in plan.operations if isinstance(plan, Plan) else ():
            operation.user = operation.user or self._user
        return plan

    def format(self, arguments: Arguments, states: Sequence[OperationState]) -> ToolOutput:
        return self._tool.format(arguments, states)
