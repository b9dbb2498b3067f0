"""`Tool`: the base class for a tool whose arguments are described and validated by a pydantic model."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Generic, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from harness.llm.types import ToolSchema
from harness.text import one_line
from harness.tools.translator import Arguments, Invalid, Plan, ToolOutput
from sandbox_agent.state import OperationState

_MOST_PROBLEMS = 5


class Parameters(BaseModel):
    """The base class for a tool's arguments. Unknown arguments are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def _check_system_text(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    if "\0" in text:
        raise ValueError("it holds a NUL character, which no command or path can; use printf '\\0' for one")
    return text


SystemText = Annotated[str, AfterValidator(_check_system_text)]
"""A command or a path: not blank, and with no NUL."""

P = TypeVar("P", bound=BaseModel)


class Tool(ABC, Generic[P]):
    """The base class for tools. Set the three attributes, and write `plan` and `report`; neither may do I/O.

    Attributes:
        name: What the model calls the tool: 1 to 64 letters, digits, `_` or `-`.
        description: Tells the model what the tool does.
        parameters: The pydantic model of its arguments, usually a subclass of `Parameters`.
    """

    name: str
    description: str
    parameters: type[P]

    @abstractmethod
    def plan(self, arguments: P) -> Plan | Invalid:
        """Return the operations that carry out a call, or `Invalid` with a reason for the model."""

    @abstractmethod
    def report(self, arguments: P, states: Sequence[OperationState]) -> ToolOutput:
        """Return the call's result for the model.

        Args:
            arguments: The call's validated arguments.
            states: One for each operation of the plan. An operation that is still running has no result.
        """

    @property
    def schema(self) -> ToolSchema:
        """The tool's description for the model, with a JSON Schema made from `parameters`."""
        return ToolSchema(name=self.name, description=self.description, parameters=_schema(self.parameters))

    def translate(self, arguments: Arguments) -> Plan | Invalid:
        """Validate the arguments and call `plan`. Returns `Invalid` if they do not fit `parameters`."""
        try:
            parsed = self._parse(arguments)
        except ValidationError as error:
            return Invalid(self._explain(error))
        return self.plan(parsed)

    def format(self, arguments: Arguments, states: Sequence[OperationState]) -> ToolOutput:
        """Parse the arguments and call `report`."""
        return self.report(self._parse(arguments), states)

    def _parse(self, arguments: Arguments) -> P:
        # Many models write null for an optional argument that they mean to leave out.
        optional = {name for name, field in self.parameters.model_fields.items() if not field.is_required()}
        given = {
            name: value for name, value in arguments.items() if value is not None or name not in optional
        }
        # Strict, or `true` would be a timeout of one second; as JSON, or an array would be no tuple.
        return self.parameters.model_validate_json(json.dumps(given), strict=True)

    def _explain(self, error: ValidationError) -> str:
        problems = []
        for problem in error.errors()[:_MOST_PROBLEMS]:
            where = one_line(".".join(map(str, problem["loc"])), 60) or "arguments"
            what = {"missing": "it is required", "extra_forbidden": "there is no such argument"}.get(
                problem["type"], problem["msg"].removeprefix("Value error, ")
            )
            problems.append(f"`{where}`: {what}.")
        schema = json.dumps(_schema(self.parameters), separators=(",", ":"))
        return f"Nothing ran. {' '.join(problems)} {self.name} takes {schema}"


class _Untitled(GenerateJsonSchema):
    """Generates a JSON Schema without titles, which only repeat names and cost tokens in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@cache
def _schema(parameters: type[BaseModel]) -> dict[str, Any]:
    schema = parameters.model_json_schema(schema_generator=_Untitled)
    return {key: value for key, value in schema.items() if key not in ("title", "description")}
