"""`Compose`: names the Compose files of a sandbox, and how to read them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, JsonValue, PlainSerializer

from harness.errors import UsageError
from harness.sandbox.fields import Name, StrictModel, Text


class ComposeError(UsageError):
    """A Compose file is invalid, or has keys that are refused. Nothing was started."""


def _absolute(path: object) -> object:
    return os.path.abspath(Path(path).expanduser()) if isinstance(path, str | os.PathLike) else path


_HostPath = Annotated[Text, BeforeValidator(_absolute)]
_NEVER_STORED = PlainSerializer(lambda value: None if value else value, when_used="json")


class Compose(StrictModel):
    """Compose files, with the options of `docker compose` that say how to read them.

    `documents` and `variables` may hold secrets, so a ticket or a session stores None in their place.
    """

    files: tuple[_HostPath, ...] = ()
    """Each is laid over those before it, as with several `-f`."""
    documents: Annotated[tuple[dict[str, JsonValue], ...] | None, _NEVER_STORED] = Field((), repr=False)
    """Compose files held as data, laid over `files`."""
    variables: Annotated[dict[Name, Text] | None, _NEVER_STORED] = Field({}, repr=False)
    """Values for `${NAME}`. They need no trust."""
    profiles: tuple[Name, ...] = ()
    """The profiles to enable."""
    directory: _HostPath | None = None
    """Where relative paths start. None: beside the first file, or else `project`."""
    project: _HostPath | None = None
    """The directory that paths may not leave without trust. None: the git repository or the Python package
    that holds `directory`, or else `directory` itself."""


ComposeOption = Compose | str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Mapping[str, Any]


def as_compose(value: object) -> object:
    """Read a path, a list of paths, or a Compose file held as data, as the fields of a `Compose`."""
    match value:
        case str() | os.PathLike():
            return {"files": [value]}
        case list() | tuple():
            return {"files": value}
        case {"services": _} | {"include": _}:
            return {"documents": [value]}
    return value
