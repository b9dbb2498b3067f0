"""The base class and the field types of specs and engine options."""

import posixpath
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from harness.errors import UsageError


def _size(value: object) -> object:
    """Reads sizes as Docker and Kubernetes users write them. Every unit is a power of 1,024."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?", value.strip().lower()):
        return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    raise ValueError(f"{value!r} is not a size such as '512m' or '4g'")


def _text(value: str) -> str:
    if re.search("[\0\ud800-\udfff]", value):
        raise ValueError("must be valid Unicode with no NUL")
    return value


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"{path!r} must be an absolute path")
    return posixpath.normpath(path)


Text = Annotated[str, AfterValidator(_text)]
Name = Annotated[str, Field(min_length=1), AfterValidator(_text)]
SandboxPath = Annotated[Text, AfterValidator(_absolute)]
Size = Annotated[int, BeforeValidator(_size)]


class StrictModel(BaseModel):
    """A frozen model with no unknown fields, the base of specs and engine options.

    Bad values raise one UsageError, which does not quote the values of environment variables.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise UsageError("; ".join(map(self._describe, error.errors()))) from None

    @classmethod
    def _describe(cls, problem: Mapping[str, Any]) -> str:
        where = list(map(str, problem["loc"][:2]))
        if problem["type"] == "extra_forbidden":
            return f"There is no option {where[-1]!r}. Choose from: {', '.join(cls.model_fields)}."
        return ": ".join((*where, problem["msg"].removeprefix("Value error, ")))
