"""Sets the groups, resource limits and capabilities that all of the agent's children inherit."""

import ctypes
import os
import resource
from collections.abc import Sequence

from sandbox_agent.process.users import find_group, libc
from sandbox_agent.shared.capabilities import CAPABILITY_NAMES

_PR_CAPBSET_READ, _PR_CAPBSET_DROP = 23, 24
_CAPABILITY_VERSION = 0x20080522
_RLIMIT_LOCKS = 10


def add_groups(names: Sequence[str]) -> None:
    """Join groups, by name or number. `find_user` gives them to every other user as well."""
    if groups := {find_group(name) for name in names} - set(os.getgroups()):
        os.setgroups([*os.getgroups(), *groups])


def set_limits(limits: Sequence[str]) -> None:
    """Set resource limits, each given as NAME=SOFT:HARD. Raises OSError if one cannot be set."""
    for limit in limits:
        name, _, values = limit.partition("=")
        soft, hard = map(int, values.split(":"))
        try:
            number = _RLIMIT_LOCKS if name == "locks" else getattr(resource, f"RLIMIT_{name.upper()}")
            resource.setrlimit(number, (soft, hard))
        except (AttributeError, ValueError) as error:
            raise OSError(f"The ulimit {limit} cannot be set: {error}") from None


def withhold_capabilities(names: Sequence[str]) -> None:
    """Keep capabilities from every program that this thread starts. The agent itself retains them."""
    if not names:
        return
    for number in map(CAPABILITY_NAMES.index, names):
        if libc().prctl(_PR_CAPBSET_READ, number, 0, 0, 0) == 1:
            _require(libc().prctl(_PR_CAPBSET_DROP, number, 0, 0, 0))
    # Older engines also fill the inheritable set, through which root would get them back.
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    _require(libc().capget(header, sets))
    sets[2] = sets[5] = 0
    _require(libc().capset(header, sets))


def _require(status: int) -> None:
    if status != 0:
        raise OSError(ctypes.get_errno(), "The sandbox is not permitted to drop capabilities.")
