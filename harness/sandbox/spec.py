"""`SandboxSpec`: the validated settings of a sandbox, as plain data that a session can store."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypedDict, Unpack

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from harness.errors import UsageError
from harness.sandbox.egress import Allowlist

MIB = 1 << 20
DEFAULT_WORKDIR = "/workspace"
DEFAULT_LEASE = 600.0

Route = Literal["direct", "tunnel"]
RouteName = Literal["auto", "direct", "tunnel"]
Network = Literal["none", "open"]


def _size(value: object) -> object:
    """Reads sizes as Docker and Kubernetes users write them. Every unit is a power of 1,024."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?", value.strip().lower()):
        return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))
    raise ValueError(f"{value!r} is not a size such as '512m' or '4g'")


def _enough_memory(size: int) -> int:
    if size < 64 * MIB:
        raise ValueError(f"{size} bytes is too little; give at least '64m'")
    return size


def _text(value: str) -> str:
    if re.search("[\0\ud800-\udfff]", value):
        raise ValueError("must be valid Unicode with no NUL")
    return value


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"{path!r} must be an absolute path")
    return posixpath.normpath(path)


def _host_path(path: object) -> object:
    return str(Path(path).expanduser().absolute()) if isinstance(path, str | os.PathLike) else path


Text = Annotated[str, AfterValidator(_text)]
Name = Annotated[str, Field(min_length=1), AfterValidator(_text)]
SandboxPath = Annotated[Text, AfterValidator(_absolute)]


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


class Mount(StrictModel):
    """A directory or file of the host that is shared live with the sandbox. One may lie inside another.

    Args:
        source: The path on the host. It is made absolute, and `~` is expanded.
        target: The absolute path in the sandbox.
        read_only: Commands cannot write to it.
    """

    source: Annotated[Text, BeforeValidator(_host_path)]
    target: SandboxPath
    read_only: bool = False

    def __init__(self, source: str | os.PathLike[str], target: str, read_only: bool = False) -> None:
        super().__init__(source=source, target=target, read_only=read_only)


class SandboxOptions(TypedDict, total=False):
    """The fields of `SandboxSpec` as keyword arguments."""

    engine: str
    route: RouteName
    workdir: str | None
    user: str | None
    env: Mapping[str, str]
    remember_env: bool
    mounts: Sequence[Mount]
    memory: int | str | None
    cpus: float | None
    processes: int | None
    network: Network
    allow_hosts: Sequence[str]
    ask_hosts: bool | None
    runtime: str | None
    read_only: bool
    labels: Mapping[str, str]
    lease: float
    keep: bool
    engine_options: Mapping[str, JsonValue]


class SandboxSpec(StrictModel):
    """All the settings of a sandbox. It is immutable: `of` makes a changed copy.

    Raises:
        UsageError: A field is unknown or has a bad value.
    """

    image: Name | None = None
    """The image to start from. None: Farhand's default image."""
    engine: Name = "docker"
    """Where it runs: "docker", "kubernetes", "host", or an engine of your own as "module:Class"."""
    route: RouteName = "auto"
    """How the host reaches it. "auto" is "direct" where that can work, and else "tunnel"."""
    workdir: SandboxPath | None = None
    """The working directory, made if it is missing. None: the image's, or /workspace if it names none."""
    user: Name | None = None
    """NAME or UID, with or without ":GROUP". None: the image's; with a writable mount, the host's."""
    env: dict[Annotated[str, Field(pattern="^[^=\0]+$")], Text] = Field(default={}, repr=False)
    """Environment variables, which override the image's."""
    remember_env: bool = True
    """False: write `env` to no file of Farhand's. Then give it again to `attach`, for a restart."""
    mounts: tuple[Mount, ...] = ()
    """Directories and files of the host to share."""
    memory: Annotated[int, BeforeValidator(_size), AfterValidator(_enough_memory)] | None = 4096 * MIB
    """The limit in bytes, or a size such as "512m", with no swap beyond it. None: no limit."""
    cpus: Annotated[float, Field(ge=0.01)] | None = None
    """How many processors it may use, which may be a fraction. None: no limit."""
    processes: Annotated[int, Field(ge=32)] | None = 4096
    """The limit on processes and threads together. None: no limit."""
    network: Network = "none"
    """With "none" it has only loopback. With "open" it has the engine's default network."""
    allow_hosts: tuple[Name, ...] = ()
    """Names that commands may reach through the host's proxy, although the sandbox has no network."""
    ask_hosts: bool | None = None
    """Give commands that proxy even with no `allow_hosts`. None: if `Hooks.ask_host` is there to answer."""
    runtime: Name | None = None
    """An OCI runtime that the engine knows, such as "runsc"."""
    read_only: bool = False
    """Only /tmp, the workdir and mounts can be written."""
    labels: dict[Name, Text] = {}
    """For finding it with `list_sandboxes` and `prune_sandboxes`."""
    lease: Annotated[float, Field(gt=0)] = DEFAULT_LEASE
    """Seconds that the sandbox lives on with no client and no running operation."""
    keep: bool = False
    """When it stops, keep its files, so that it can be started again from its ticket."""
    engine_options: dict[str, JsonValue] = {}
    """Settings of the engine, such as Docker's `host` or Kubernetes's `namespace`."""

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        if self.allow_hosts and self.network == "open":
            raise ValueError("allow_hosts would restrict nothing with network='open'; give one or the other")
        Allowlist(self.allow_hosts)
        return self

    @property
    def has_proxy(self) -> bool:
        """Whether commands get the HTTP proxy that leads to allowed hosts."""
        return self.network == "none" and bool(self.allow_hosts or self.ask_hosts)

    @classmethod
    def of(cls, image: "str | SandboxSpec | None" = None, **options: Unpack[SandboxOptions]) -> "SandboxSpec":
        """Make a spec for an image, or a changed copy of another spec.

        Args:
            image: An image's name, a spec to copy, or None for the default image.
            **options: The fields to set.

        Raises:
            UsageError: An option is unknown or has a bad value.
        """
        base: dict[str, Any] = dict(image) if isinstance(image, SandboxSpec) else {"image": image}
        return cls(**{**base, **options})
