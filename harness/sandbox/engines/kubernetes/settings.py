"""Expresses a spec's profile and container settings in a pod's terms. No I/O."""

import re
from typing import Any

from pydantic import TypeAdapter

from harness.errors import UsageError
from harness.sandbox import privileges
from harness.sandbox.fields import Size
from harness.sandbox.spec import SandboxSpec

_DOCKER_SYSCTLS = {"net.ipv4.ping_group_range": "0 2147483647", "net.ipv4.ip_unprivileged_port_start": "0"}
_NO_NEW_PRIVILEGES = ("no-new-privileges", "no-new-privileges=true")
_UNCONFINED = {"seccomp=unconfined": "seccompProfile", "apparmor=unconfined": "appArmorProfile"}


def check_settings(spec: SandboxSpec) -> None:
    """Raise UsageError for a container setting that a pod cannot have."""
    for option in _security_options(spec):
        if option not in (*_NO_NEW_PRIVILEGES, "no-new-privileges=false", *_UNCONFINED):
            raise UsageError(f"A pod cannot have the security option {option[:60]!r}. Use the pod overlay.")
    if not re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name := spec.container.hostname or "unset"):
        raise UsageError(f"A pod's hostname has only lower-case letters, digits and hyphens, not {name!r}.")


def security_context(spec: SandboxSpec) -> dict[str, Any]:
    """The privileges of a container in which the agent is root."""
    if spec.container.privileged:
        return {"privileged": True, "allowPrivilegeEscalation": True}
    options, wanted = _security_options(spec), privileges.container_capabilities(spec)
    capabilities = {"drop": [] if wanted == ["ALL"] else ["ALL"], "add": wanted}
    if "NET_RAW" in wanted and "NET_RAW" not in spec.container.cap_add:
        # The baseline Pod Security level lets a pod keep NET_RAW, if its runtime gives it, but not add it.
        # With no network it goes, since forged packets get past some network policies.
        wanted.remove("NET_RAW")
        if spec.network == "open":
            capabilities["drop"] = sorted(privileges.DOCKER - {*wanted, "NET_RAW"})
    may_escalate = spec.as_docker and not any(option in _NO_NEW_PRIVILEGES for option in options)
    return {
        # The API server refuses to forbid escalation beside SYS_ADMIN.
        "allowPrivilegeEscalation": may_escalate or not {"ALL", "SYS_ADMIN"}.isdisjoint(wanted),
        "capabilities": capabilities,
        **{_UNCONFINED[option]: {"type": "Unconfined"} for option in options if option in _UNCONFINED},
    }


def pod_settings(spec: SandboxSpec) -> dict[str, Any]:
    """The fields of a pod's spec for its host name, further hosts and kernel parameters."""
    container = spec.container
    sysctls = (_DOCKER_SYSCTLS if spec.as_docker else {}) | container.sysctls
    return {
        "hostname": container.hostname,
        "hostAliases": [{"ip": address, "hostnames": [name]} for name, address in container.extra_hosts],
        "securityContext": {"sysctls": [{"name": name, "value": value} for name, value in sysctls.items()]},
    }


def memory_volumes(spec: SandboxSpec) -> dict[str, dict[str, str]]:
    """The `emptyDir` of each file system in memory, by path. Of a tmpfs's options, only the size is kept."""
    sizes = {"/dev/shm": spec.shm_size} if spec.shm_size else {}
    for path, options in spec.container.tmpfs.items():
        size = re.search(r"(?:^|,)size=([0-9]+[kmg]?)(?:,|$)", options, re.IGNORECASE)
        sizes[path] = TypeAdapter(Size).validate_python(size[1]) if size else 0
    return {
        path: {"medium": "Memory"} | ({"sizeLimit": str(size)} if size else {})
        for path, size in sizes.items()
    }


def _security_options(spec: SandboxSpec) -> list[str]:
    """Docker takes a colon or an equals sign after an option's name."""
    return [re.sub("^([a-z-]+):", r"\1=", option) for option in spec.container.security_options]
