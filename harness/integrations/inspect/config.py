"""Turns each form of an Inspect task's sandbox config into a `SandboxSpec`."""

import os
import re
from pathlib import Path
from typing import Any

from inspect_ai.util import (
    ComposeBuild,
    ComposeConfig,
    ComposeService,
    SandboxEnvironmentConfigType,
    is_compose_yaml,
    is_dockerfile,
    parse_compose_yaml,
)
from pydantic import SerializerFunctionWrapHandler, model_serializer

from harness.errors import UsageError
from harness.sandbox import SandboxSpec
from harness.sandbox.main_plan import with_idle_command

_SPEC_FIELDS = {
    "image": "image",
    "working_dir": "workdir",
    "user": "user",
    "mem_limit": "memory",
    "cpus": "cpus",
}
_TRANSLATED = {*_SPEC_FIELDS, "build", "environment", "network_mode"}
_KEEP_ALIVE = re.compile(r"tail -f /dev/null|sleep infinity")
_RETRY_PREFIX = "FARHAND_ENV_"
_NEEDLESS = {"init", "stop_grace_period", "x_default"}


class FarhandConfig(SandboxSpec):
    """Any option of a sandbox: `SandboxEnvironmentSpec("farhand", FarhandConfig(memory="8g"))`."""

    as_docker: bool = True
    """Inspect's tasks are written for Docker. False gives Farhand's tight profile."""
    run_image_command: bool = False
    """Run the image's CMD, as for a Compose service with no `command`. Otherwise only its entrypoint runs."""
    dockerfile: str | None = None
    """Built, and used in place of `image`."""
    context: str | None = None
    withheld_env: tuple[str, ...] = ()
    """In a config that was read from a log: the names of its variables, whose values no log holds."""

    @model_serializer(mode="wrap")
    def _without_values(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {**serialize(self), "env": {}, "withheld_env": [*self.withheld_env, *self.env]}

    def __hash__(self) -> int:
        # Inspect keeps configs in sets, and the spec's dictionaries have no hash.
        return hash((self.image, self.dockerfile))


async def resolve(config: SandboxEnvironmentConfigType | None) -> SandboxSpec:
    """The spec for a task's config. It builds the image, if the config names a Dockerfile."""
    read = _read(config)
    fields: dict[str, Any] = {**_given(read), "as_docker": read.as_docker}
    dockerfile, context = fields.pop("dockerfile", None), fields.pop("context", None)
    fields["env"] = _given_again(fields.pop("withheld_env", ())) | read.env
    runs_command = fields.pop("run_image_command", False)
    spec = SandboxSpec(**fields)
    spec = spec if runs_command else with_idle_command(spec, ("tail", "-f", "/dev/null"))
    if dockerfile is None:
        return spec

    from harness.sandbox.engines.docker.build import with_built_image

    return await with_built_image(spec, dockerfile, context=context)


def _given(spec: SandboxSpec) -> dict[str, Any]:
    """The fields that were set. The defaults of the others depend on the profile."""
    return {name: getattr(spec, name) for name in spec.model_fields_set}


def _given_again(names: tuple[str, ...]) -> dict[str, str]:
    """The variables of a config that `inspect eval-retry` read from a log."""
    if missing := [_RETRY_PREFIX + name for name in names if _RETRY_PREFIX + name not in os.environ]:
        raise UsageError(f"A log holds no values of a sandbox's variables. Set {', '.join(missing)}.")
    return {name: os.environ[_RETRY_PREFIX + name] for name in names}


def _read(config: SandboxEnvironmentConfigType | None) -> FarhandConfig:
    match config:
        case SandboxSpec():
            return FarhandConfig(**_given(config))
        case ComposeConfig():
            return _from_compose(config, Path())
        case str() if is_compose_yaml(config):
            return _from_compose(parse_compose_yaml(config), Path(config).parent)
        case str() if is_dockerfile(config):
            return FarhandConfig(dockerfile=config)
        case str() | None:
            return FarhandConfig(image=config)
    raise UsageError(
        "The config of a farhand sandbox is an image, a Dockerfile, a Compose file or a FarhandConfig, "
        f"not a {type(config).__name__}."
    )


def _from_compose(compose: ComposeConfig, folder: Path) -> FarhandConfig:
    if len(compose.services) != 1:
        raise _refusal(f"{len(compose.services)} services")
    (service,) = compose.services.values()
    _check(service)
    fields: dict[str, Any] = {
        ours: value for theirs, ours in _SPEC_FIELDS.items() if (value := getattr(service, theirs))
    }
    if service.build:
        build = ComposeBuild(context=service.build) if isinstance(service.build, str) else service.build
        context = folder / (build.context or ".")
        fields |= {"context": str(context), "dockerfile": str(context / (build.dockerfile or "Dockerfile"))}
    network = "none" if service.network_mode == "none" else "open"
    container = {name: fields.get(name) for name in ("user", "workdir")}
    for name in ("entrypoint", "command"):
        words = getattr(service, name, None)
        container[name] = words.split() if isinstance(words, str) else words
    env = _variables(service)
    return FarhandConfig(**fields, network=network, env=env, container=container, run_image_command=True)


def _check(service: ComposeService) -> None:
    """An eval that ran without part of its set-up would give wrong scores, and no sign of it."""
    for name, value in service.model_dump(exclude_none=True).items():
        if name in _NEEDLESS or name.startswith("x-"):
            continue
        text = " ".join(map(str, value)) if isinstance(value, list) else str(value)
        if name in ("command", "entrypoint") and _KEEP_ALIVE.fullmatch(text):
            continue
        if name not in _TRANSLATED or (name == "network_mode" and value not in ("none", "bridge")):
            raise _refusal(f"this `{name}`")
        if "$" in text:
            raise _refusal(f"a variable in `{name}`")


def _variables(service: ComposeService) -> dict[str, str]:
    """As in Compose, a name with no value takes the host's."""
    given = service.environment or {}
    if isinstance(given, list):
        pairs = (entry.partition("=") for entry in given)
        given = {name: value if equals else None for name, equals, value in pairs}
    found = {name: os.environ.get(name) if value is None else value for name, value in given.items()}
    return {name: value for name, value in found.items() if value is not None}


def _refusal(what: str) -> UsageError:
    return UsageError(
        f"A farhand sandbox cannot follow a Compose file with {what}. "
        'Give the task a FarhandConfig, or keep sandbox="docker" for it.'
    )
