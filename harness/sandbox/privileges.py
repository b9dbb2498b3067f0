"""Decides which Linux capabilities a sandbox has, from its profile and its container settings. No I/O."""

from harness.sandbox.spec import SandboxSpec
from sandbox_agent.shared.capabilities import CAPABILITY_NAMES

TIGHT = frozenset({"CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETUID", "SETGID", "KILL"})
"""What package managers, `su` and `tar` need. The agent needs them too, to act for other users."""
DOCKER = TIGHT | {"AUDIT_WRITE", "MKNOD", "NET_BIND_SERVICE", "NET_RAW", "SETFCAP", "SETPCAP", "SYS_CHROOT"}
"""The default of `docker run`."""


def container_capabilities(spec: SandboxSpec) -> list[str]:
    """The capabilities to ask the engine for: those of commands, and those that the agent needs."""
    if "ALL" in spec.container.cap_add:
        return ["ALL"]  # Only the engine knows which ones its kernel has.
    return sorted(_for_commands(spec) | _for_agent(spec))


def withheld_capabilities(spec: SandboxSpec) -> list[str]:
    """The capabilities that the container has, and that the agent must keep from commands."""
    granted = set(CAPABILITY_NAMES) if "ALL" in spec.container.cap_add else _for_agent(spec)
    return sorted(granted - _for_commands(spec))


def _for_commands(spec: SandboxSpec) -> frozenset[str]:
    added, dropped = frozenset(spec.container.cap_add), frozenset(spec.container.cap_drop)
    if spec.container.privileged:
        return frozenset(CAPABILITY_NAMES)
    if "ALL" in added:
        return frozenset(CAPABILITY_NAMES) - dropped
    if "ALL" in dropped:
        return added
    return ((DOCKER if spec.as_docker else TIGHT) - dropped) | added


def _for_agent(spec: SandboxSpec) -> frozenset[str]:
    # To withhold a capability from its children, a process needs SETPCAP.
    return TIGHT if _for_commands(spec) >= TIGHT else TIGHT | {"SETPCAP"}
