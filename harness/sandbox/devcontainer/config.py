"""The properties of `devcontainer.json`, and how those in an image's label are merged with them."""

import json
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import json5
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel

from harness.sandbox.compose.source import DevContainerError
from harness.text import one_line

METADATA_LABEL = "devcontainer.metadata"
SETUP_STAGES = ("onCreateCommand", "updateContentCommand", "postCreateCommand")
START_STAGES = ("postStartCommand", "postAttachCommand")

_MOST_BYTES = 1 << 20
_NO_EFFECT = frozenset(
    {
        *("$schema", "name", "id"),
        # These are for an editor.
        *("customizations", "extensions", "settings", "devPort", "portsAttributes", "otherPortsAttributes"),
        # The agent reaps orphans, every command is awaited, and files are copies that the user owns.
        *("init", "waitFor", "updateRemoteUserUID"),
    }
)
_DONE_ANYWAY = {"userEnvProbe": ("none",), "shutdownAction": ("stopContainer", "stopCompose")}

Command = str | list[str] | dict[str, str | list[str]]


def _listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


class _Properties(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel, extra="allow", frozen=True, coerce_numbers_to_str=True, defer_build=True
    )


class Build(_Properties):
    """The `build` property."""

    dockerfile: str | None = None
    context: str | None = None
    args: dict[str, str] = {}
    target: str | None = None
    options: list[str] = []


class Metadata(_Properties):
    """The properties that may also be in an image's label."""

    container_user: str | None = None
    remote_user: str | None = None
    container_env: dict[str, str] = {}
    remote_env: dict[str, str | None] = {}
    override_command: bool | None = None
    privileged: bool = False
    cap_add: list[str] = []
    security_opt: list[str] = []
    mounts: Annotated[list[str | dict[str, str]], BeforeValidator(_listed)] = []
    forward_ports: list[str] = []
    on_create_command: Command | None = None
    update_content_command: Command | None = None
    post_create_command: Command | None = None
    post_start_command: Command | None = None
    post_attach_command: Command | None = None

    @classmethod
    def of(cls, properties: object, where: str) -> Self:
        """Validate parsed JSON, in which null sets nothing. Raises DevContainerError."""
        if not isinstance(properties, dict):
            raise DevContainerError(f"{where} must hold a JSON object.")
        try:
            return cls.model_validate({key: value for key, value in properties.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            raise DevContainerError(f"{where}: {problem['loc'][0]} is invalid. {problem['msg']}.") from None

    def not_followed(self) -> list[str]:
        """The names of the properties that ask for something that Farhand does not do."""
        return [
            f"{key} ({', '.join(value)})" if key == "features" and isinstance(value, dict) else key
            for key, value in (self.model_extra or {}).items()
            if key not in _NO_EFFECT and value not in ({}, [], *_DONE_ANYWAY.get(key, ()))
        ]

    def script(self, stage: str) -> str:
        """A lifecycle command, by its property's name, as a script for any POSIX shell. Empty if unset."""
        return _script(self.model_dump(by_alias=True).get(stage))


class Config(Metadata):
    """A whole `devcontainer.json`."""

    image: str | None = None
    build: Build = Field(default_factory=Build)
    docker_file: str | None = None
    """With `context`, the older spelling of `build`."""
    context: str | None = None
    docker_compose_file: Annotated[list[str], BeforeValidator(_listed)] = []
    service: str | None = None
    run_services: list[str] | None = None
    workspace_folder: str | None = None
    workspace_mount: str | None = None
    run_args: list[str] = []
    app_port: Annotated[list[str], BeforeValidator(_listed)] = []
    initialize_command: Command | None = None


def parse(path: Path) -> Any:
    """Read JSON that may have comments and trailing commas. Raises DevContainerError."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise DevContainerError(f"{path} is over {_MOST_BYTES >> 20} MiB.")
        return json5.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise DevContainerError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise DevContainerError(f"{path} is not UTF-8. Save it with that encoding.") from None
    except (ValueError, RecursionError) as error:
        reason = one_line(str(error).replace("<string>:", "line "))
        raise DevContainerError(f"{path} is not valid JSON with comments: {reason}.") from None


def parse_label(labels: Mapping[str, str]) -> list[Any]:
    """The entries of an image's metadata label. Raises DevContainerError."""
    try:
        entries = json.loads(labels.get(METADATA_LABEL) or "[]")
    except (ValueError, RecursionError):
        raise DevContainerError(f"The image's {METADATA_LABEL} label is not valid JSON.") from None
    return entries if isinstance(entries, list) else [entries]


def merged(entries: Sequence[Metadata]) -> Metadata:
    """Merge as the specification does: lists are joined, and otherwise the last entry wins.

    Lifecycle commands are the exception, and must be read from each entry.
    """
    fields: dict[str, Any] = {}
    for entry in entries:
        for name in entry.model_fields_set & Metadata.model_fields.keys():
            match fields.get(name), getattr(entry, name):
                case list(earlier), list(later):
                    fields[name] = [*(each for each in earlier if each not in later), *later]
                case dict(earlier), dict(later):
                    fields[name] = earlier | later
                case _, later:
                    fields[name] = later
    return Metadata().model_copy(update=fields | {"privileged": any(each.privileged for each in entries)})


def _script(command: Command | None) -> str:
    if not command:
        return ""
    if isinstance(command, dict):
        jobs = filter(None, map(_script, command.values()))
        started = "".join(f'{job} & jobs="$jobs $!"; ' for job in jobs)
        return f"(jobs=; {started}failed=0; for job in $jobs; do wait $job || failed=$?; done; exit $failed)"
    return f"(exec {shlex.join(['/bin/sh', '-c', command] if isinstance(command, str) else command)})"
