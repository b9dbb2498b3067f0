"""A translator written from a pydantic model of its arguments."""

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
    """A base for a tool's arguments that refuses the ones it does not know."""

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
    """Set the three attributes and write `plan` and `report`. Neither may do I/O."""

    name: str
    description: str
    parameters: type[P]

    @abstractmethod
    def plan(self, arguments: P) -> Plan | Invalid:
        """The operations that carry out a call."""

    @abstractmethod
    def report(self, arguments: P, states: Sequence[OperationState]) -> ToolOutput:
        """How the call went, or is going, given a state for each operation of its plan."""

    @property
    def schema(self) -> ToolSchema:
        return ToolSchema(name=self.name, description=self.description, parameters=_schema(self.parameters))

    def translate(self, arguments: Arguments) -> Plan | Invalid:
        try:
            parsed = self._parse(arguments)
        except ValidationError as error:
            return Invalid(self._explain(error))
        return self.plan(parsed)

    def format(self, arguments: Arguments, states: Sequence[OperationState]) -> ToolOutput:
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
    """Titles only repeat names, and are paid for in every request."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@cache
def _schema(parameters: type[BaseModel]) -> dict[str, Any]:
    schema = parameters.model_json_schema(schema_generator=_Untitled)
    return {key: value for key, value in schema.items() if key not in ("title", "description")}
