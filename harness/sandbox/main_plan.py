"""Works out a sandbox's main process and health check from its spec and its image, by Docker's rules."""

import re
from collections.abc import Mapping
from typing import Any

from harness.errors import UsageError
from harness.sandbox.container_settings import ContainerSettings, HealthCheck
from harness.sandbox.engine import capabilities_of
from harness.sandbox.spec import SandboxSpec
from sandbox_agent.shared.main_plan import HealthPlan, MainPlan
from sandbox_agent.shared.signals import signal_number

ImageConfig = Mapping[str, Any]
"""An image's OCI configuration, with keys such as "Entrypoint" and "Healthcheck"."""

_KEEP_ALIVE = re.compile(r"(/(usr/)?bin/)?((ba)?sh -c )?(/(usr/)?bin/)?(sleep infinity|tail -f /dev/null)")
"""Commands that only keep a container from ending, which the agent does in any case."""
_SHELL = ("/bin/sh", "-c")


def main_arguments(spec: SandboxSpec, image: ImageConfig) -> list[str]:
    """The agent's arguments for the main process. There are none if nothing is to run or be checked."""
    container, inherited = spec.container, image if spec.as_docker else {}
    argv = _argv(container, inherited)
    health = _health(container.health_check or HealthCheck(), inherited)
    if not argv and not health:
        return []
    try:
        stop_signal = signal_number(container.stop_signal or image.get("StopSignal") or "TERM")
    except ValueError as error:
        raise UsageError(f"The image's STOPSIGNAL is wrong: {error}.") from None
    plan = MainPlan(
        argv,
        health,
        container.stdin_open,
        stop_signal,
        container.stop_timeout,
        container.restart,
        container.max_restarts,
    )
    arguments = [f"--main={plan.encode()}", *([] if container.autostart else ["--main-held"])]
    if user := container.user or image.get("User"):
        arguments.append(f"--main-user={user}")
    if workdir := container.workdir or image.get("WorkingDir"):
        arguments.append(f"--main-workdir={workdir}")
    return arguments


def with_idle_command(spec: SandboxSpec, command: tuple[str, ...] = ("sleep", "infinity")) -> SandboxSpec:
    """Replace the image's CMD with one that only waits, as frameworks do that exec in a Docker container.

    The image's entrypoint still runs, with that as its arguments. A spec that says what runs is unchanged.
    """
    container = spec.container
    is_chosen = container.entrypoint is not None or container.command is not None
    if is_chosen or not spec.as_docker or not capabilities_of(spec.engine).isolates:
        return spec
    return spec.with_container(command=command)


def needs_image(spec: SandboxSpec) -> bool:
    """Whether the image's configuration has a say in what runs, or in how it is checked."""
    check = spec.container.health_check
    return spec.as_docker and (spec.container.entrypoint is None or check is None or check.test is None)


def _argv(container: ContainerSettings, image: ImageConfig) -> list[str]:
    if container.entrypoint is not None:
        argv = [*container.entrypoint, *(container.command or ())]
    else:
        command = (image.get("Cmd") or ()) if container.command is None else container.command
        argv = [*(image.get("Entrypoint") or ()), *command]
    argv = argv[1:] if argv[:1] == [""] else argv  # As `ENTRYPOINT [""]` leaves it.
    return [] if _KEEP_ALIVE.fullmatch(" ".join(argv)) else argv


def _health(check: HealthCheck, image: ImageConfig) -> HealthPlan | None:
    theirs, shell = image.get("Healthcheck") or {}, image.get("Shell") or _SHELL
    test = check.test
    if test is None:
        kind, *words = theirs.get("Test") or ["NONE"]
        test = tuple(words) if kind == "CMD" else " ".join(words)
    if not test:
        return None

    def seconds(own: float | None, key: str, default: float) -> float:
        return own or theirs.get(key, 0) / 1e9 or default  # To Docker, zero means "not set".

    return HealthPlan(
        [*shell, test] if isinstance(test, str) else list(test),
        seconds(check.interval, "Interval", 30),
        seconds(check.timeout, "Timeout", 30),
        check.retries or theirs.get("Retries") or 3,
        seconds(check.start_period, "StartPeriod", 0),
        seconds(check.start_interval, "StartInterval", 5),
    )
