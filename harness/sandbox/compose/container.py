"""Translates the keys of a service that concern its container alone: process, limits and privileges."""

import logging
import re
from typing import Any

from harness.sandbox import privileges
from harness.sandbox.compose.section import Section
from harness.sandbox.groups.description import PostStart

logger = logging.getLogger(__name__)

_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}
_ARCHITECTURES = {"": None, "amd64": "amd64", "x86_64": "amd64", "arm64": "arm64", "aarch64": "arm64"}
_ENGINE_KEYS = (
    *("cpu_shares", "cpu_period", "cpu_quota", "cpuset", "mem_reservation", "mem_swappiness"),
    *("memswap_limit", "dns", "dns_opt", "dns_search"),
)
_HOST_KEYS = {
    "devices": "it uses the host's devices",
    "device_cgroup_rules": "it uses the host's devices",
    "gpus": "it uses the host's GPUs",
    "cgroup": "it chooses among the host's namespaces",
    "cgroup_parent": "it joins a cgroup of the host",
    "ipc": "it shares memory beyond its container",
    "userns_mode": "it chooses among the host's namespaces",
    "oom_score_adj": "it changes which of the host's processes is killed first",
}


def spec_fields(service: Section) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the fields of a service's `SandboxSpec`, and its `Service.engine_keys`."""
    fields = service.take_all("image", "user", "read_only", workdir="working_dir")
    fields["env"] = variables(service.take("environment"))
    fields["labels"] = service.take("labels", {})
    if any(name.startswith("farhand") for name in fields["labels"]):
        service.refuse("labels", "names that begin with 'farhand' are reserved")
    if platform := service.take("platform"):
        system, architecture, *_ = f"{platform}/".split("/")
        if system != "linux" or architecture not in _ARCHITECTURES:
            service.refuse("platform", "Farhand runs linux/amd64 and linux/arm64")
        fields["architecture"] = _ARCHITECTURES.get(architecture)
    service.take_if("runtime", "runc")
    if runtime := service.take("runtime"):
        service.require_trust("runtime", "it chooses a program of the host")
        fields["runtime"] = runtime
    deploy = service.section("deploy")
    fields["container"] = {
        **{name: fields[name] for name in ("user", "workdir") if name in fields},
        **_process(service),
        **_restart(service, deploy.section("restart_policy")),
        **_privileges(service),
        **service.take_all("hostname", "shm_size", "sysctls", groups="group_add"),
        "extra_hosts": host_entries(service),
        "tmpfs": dict(entry.partition(":")[::2] for entry in service.take("tmpfs", ())),
        "ulimits": {
            name: (limit.get("soft", 0), limit.get("hard", 0)) if isinstance(limit, dict) else limit
            for name, limit in service.take("ulimits", {}).items()
        },
    }
    _take_keys_with_no_effect(service)
    deploy.take_if("replicas", 1)
    deploy.take_if("mode", "replicated")
    resources = deploy.section("resources")
    return fields | _limits(service, resources.section("limits")), _engine_keys(service, resources)


def post_start(service: Section) -> list[PostStart]:
    """The commands of a service's `post_start`."""
    return [
        PostStart(
            env=variables(hook.take("environment")), **hook.take_all("command", "user", workdir="working_dir")
        )
        for hook in service.sections("post_start")
    ]


def variables(values: dict[str, str | None] | None) -> dict[str, str]:
    """The variables that have a value. One without was to come from an environment that lacks it."""
    given = {name: value for name, value in (values or {}).items() if value is not None}
    if missing := sorted((values or {}).keys() - given.keys()):
        logger.warning("The Compose file passes on variables that it was not given: %s.", ", ".join(missing))
    return given


def host_entries(section: Section) -> list[tuple[str, str]]:
    """The names and addresses of `extra_hosts`."""
    entries = (re.split("[=:]", entry, maxsplit=1) for entry in section.take("extra_hosts", ()))
    return [(name, address) for name, address in entries]


def _process(service: Section) -> dict[str, Any]:
    settings = {"autostart": False, **service.take_all("entrypoint", "command", "stop_signal")}
    settings["stdin_open"] = any(service.take_all("tty", "stdin_open").values())
    if grace := service.take("stop_grace_period"):
        settings["stop_timeout"] = _seconds(grace)
    health = service.section("healthcheck")
    times = health.take_all("interval", "timeout", "start_period", "start_interval")
    check = {name: _seconds(text) for name, text in times.items()} | health.take_all("retries")
    match health.take("test"), health.take("disable"):
        case (_, True) | (["NONE", *_], _):
            check["test"] = ()
        case ["CMD", *arguments], _:
            check["test"] = arguments
        case ["CMD-SHELL", *script], _:
            check["test"] = " ".join(script)
    return settings | ({"health_check": check} if check else {})


def _restart(service: Section, swarm: Section) -> dict[str, Any]:
    policy, _, count = service.take("restart", "no").partition(":")
    if given := swarm.take_all(
        "condition", "max_attempts", "delay", "window"
    ):  # Compose reads the first two.
        policy, count = given.get("condition", "none"), given.get("max_attempts")
    policy = {"unless-stopped": "always", "any": "always", "none": "no"}.get(policy, policy)
    return {"restart": policy, "max_restarts": int(count or 0) or None}


def _privileges(service: Section) -> dict[str, Any]:
    settings = service.take_all("privileged", "cap_add", "cap_drop", security_options="security_opt")
    if settings.get("privileged"):
        service.require_trust("privileged", "it gives control of the host")
    added = {name.upper().removeprefix("CAP_") for name in settings.get("cap_add", ())}
    if beyond := sorted(added - privileges.DOCKER):
        service.require_trust("cap_add", f"it adds {', '.join(beyond)} to Docker's default capabilities")
    for option in settings.get("security_options", ()):
        if re.match("seccomp[=:](?!unconfined$)", option):
            service.refuse("security_opt", "Farhand cannot load a seccomp profile")
        elif not option.startswith("no-new-privileges"):
            service.require_trust("security_opt", f"{option} changes what protects the host")
    return settings


def _limits(service: Section, limits: Section) -> dict[str, Any]:
    # The tool has checked that the two spellings agree. Zero and -1 mean no limit.
    given = service.take_all("cpus", memory="mem_limit", processes="pids_limit")
    given |= limits.take_all("cpus", "memory", processes="pids")
    return {name: value for name, value in given.items() if float(value) > 0}


def _engine_keys(service: Section, resources: Section) -> dict[str, Any]:
    service.take_if("ipc", "private", "shareable")
    service.take_if("cgroup", "private")
    keys = service.take_all(*_ENGINE_KEYS, *_HOST_KEYS)
    for key in keys.keys() & _HOST_KEYS.keys():
        service.require_trust(key, _HOST_KEYS[key])
    reservations = resources.section("reservations")
    keys |= reservations.take_all(mem_reservation="memory")
    reservations.take("cpus")  # Only Swarm's scheduler reads it.
    if devices := reservations.take("devices"):
        reservations.require_trust("devices", _HOST_KEYS["gpus"])
        keys["gpus"] = [*keys.get("gpus", ()), *devices]
    return keys


def _take_keys_with_no_effect(service: Section) -> None:
    """These ask for what every service has, or change nothing under `docker compose up --detach` either."""
    service.take("init")  # The agent reaps orphans.
    # The tool has applied the first two.
    service.take_all("profiles", "label_file", "expose", "attach", "develop")
    service.take_if("scale", 1)
    logging = service.section("logging")
    logging.take_if("driver", "json-file", "local", "none")
    logging.section("options").take_all("max-size", "max-file")  # The agent bounds the log.


def _seconds(duration: str) -> float:
    """Read one of Go's durations, such as "1m30s"."""
    parts = re.findall(r"([\d.]+)([a-zµ]+)", duration)
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
