"""The settings of `docker run` and of a Compose service that have no option of their own in a spec."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from harness.sandbox.fields import Name, SandboxPath, Size, StrictModel, Text
from sandbox_agent.shared.capabilities import CAPABILITY_NAMES
from sandbox_agent.shared.signals import signal_number


def _capability(name: str) -> str:
    plain = name.upper().removeprefix("CAP_")
    if plain not in (*CAPABILITY_NAMES, "ALL"):
        raise ValueError(f"{name!r} is not a Linux capability")
    return plain


def _signal(name: str) -> str:
    signal_number(name)
    return name


def _soft_and_hard(limit: object) -> object:
    return (limit, limit) if isinstance(limit, int) else limit


def _pairs(hosts: object) -> object:
    return tuple(hosts.items()) if isinstance(hosts, Mapping) else hosts


Seconds = Annotated[float, Field(ge=0)]
Capability = Annotated[str, AfterValidator(_capability)]
NameOrNumber = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True), AfterValidator(str.strip)]
HostName = Annotated[str, Field(pattern=r"^[\w.-]+$")]


class HealthCheck(StrictModel):
    """A test of whether a sandbox's service is ready. A field left at None is the image's, else Docker's."""

    test: Text | tuple[Text, ...] | None = None
    """A script for /bin/sh, or an argv. Exit status 0 means healthy. Empty: there is no check."""
    interval: Seconds | None = None
    """Seconds between the tests that count. Docker's default is 30."""
    timeout: Seconds | None = None
    """Seconds after which a test is killed and has failed. Docker's default is 30."""
    retries: Annotated[int, Field(ge=0)] | None = None
    """How many failures in a row make the service unhealthy. Docker's default is 3."""
    start_period: Seconds | None = None
    """Seconds at the start in which failures do not count."""
    start_interval: Seconds | None = None
    """The longest time between tests in that period. Docker's default is 5."""


class ContainerSettings(StrictModel):
    """How a sandbox's container and its main process are set up. Each field means what it does in Docker.

    The main process is `entrypoint` followed by `command`. With `as_docker`, what is not given here comes
    from the image. Without it, only what is given here runs.
    """

    entrypoint: tuple[Text, ...] | None = None
    """Replaces the image's ENTRYPOINT, and drops its CMD. It may be empty."""
    command: tuple[Text, ...] | None = None
    """Replaces the image's CMD."""
    user: Name | None = None
    """Who runs the main process and the health check. None: the image's user, whoever runs commands."""
    workdir: SandboxPath | None = None
    """Where those two run. None: the image's WORKDIR, or else /."""
    health_check: HealthCheck | None = None
    """Laid over the image's HEALTHCHECK."""
    autostart: bool = True
    """False: the main process waits for `box.main.start()`, after a restart too."""
    stdin_open: bool = False
    """The main process's stdin is a pipe that stays open, and not /dev/null."""
    restart: Literal["no", "always", "on-failure"] = "no"
    """Whether the main process starts again when it ends, after a pause that doubles from 0.1 seconds."""
    max_restarts: Annotated[int, Field(ge=0)] | None = None
    """How often at most. None: no limit."""
    stop_signal: Annotated[NameOrNumber, AfterValidator(_signal)] | None = None
    """What asks the main process to end, such as "SIGINT". None: the image's, or else SIGTERM."""
    stop_timeout: Seconds = 10.0
    """Seconds from that signal until the main process is killed."""

    cap_add: tuple[Capability, ...] = ()
    """Linux capabilities to add to the profile's, such as "SYS_PTRACE" or "ALL"."""
    cap_drop: tuple[Capability, ...] = ()
    """Capabilities to take from the profile's."""
    privileged: bool = False
    """All capabilities and the host's devices. Commands can then take over the host."""
    security_options: tuple[Name, ...] = ()
    """As the Docker API's SecurityOpt, such as "no-new-privileges" or "seccomp=unconfined"."""
    groups: tuple[NameOrNumber, ...] = ()
    """Further groups for every user, by name or number."""

    hostname: Annotated[HostName, Field(max_length=64)] | None = None
    """None: a name made from the sandbox's id."""
    extra_hosts: Annotated[tuple[tuple[HostName, Name], ...], BeforeValidator(_pairs)] = ()
    """Entries for /etc/hosts, as pairs of a name and an address, or as a mapping."""
    shm_size: Annotated[Size, Field(gt=0)] | None = None
    """The size of /dev/shm. None: a quarter of `memory`, or with `as_docker` 64 MiB."""
    tmpfs: dict[SandboxPath, Text] = Field(default={})
    """File systems in memory: mount options such as "size=64m", or "", by path."""
    ulimits: dict[Name, Annotated[tuple[int, int], BeforeValidator(_soft_and_hard)]] = Field(default={})
    """One number, or the soft and the hard limit, by a name such as "nofile". -1 is no limit."""
    sysctls: dict[Name, NameOrNumber] = Field(default={})
    """Kernel parameters of the container's own namespaces."""
