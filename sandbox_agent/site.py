"""Where operations happen: the sandbox's folder, user and variables, as its engine described them.

The engine starts the agent with the image's variables, and adds these, which no command sees:

    FARHAND_AGENT_USER          the default user, as in Operation.user; unset: the agent's own
    FARHAND_AGENT_WORKDIR       made for that user if missing; unset: where the agent started
    FARHAND_AGENT_ENV_<NAME>    what commands get as NAME, for variables that would harm the agent
"""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from sandbox_agent.failure import OperationError
from sandbox_agent.processes import Processes
from sandbox_agent.users import User, find_user
from sandbox_agent.wire import sandbox_pb2 as wire

AGENT_PREFIX = "FARHAND_AGENT_"
USER_VARIABLE = AGENT_PREFIX + "USER"
WORKDIR_VARIABLE = AGENT_PREFIX + "WORKDIR"
COMMAND_PREFIX = AGENT_PREFIX + "ENV_"
LOADER_VARIABLES = ("LD_PRELOAD", "LD_AUDIT", "LD_LIBRARY_PATH")
"""An engine sets these to nothing for the agent, and passes the image's values under COMMAND_PREFIX."""


@dataclass(frozen=True, slots=True)
class Site:
    processes: Processes
    workdir: str
    default_user: User
    variables: Mapping[str, str]
    """The image's and the host's. HOME is here only if one of them chose it."""
    python: tuple[str, ...]
    """The start of an argv that runs the agent's own interpreter."""

    @classmethod
    def of(cls, given: Mapping[str, str], processes: Processes) -> "Site":
        user = find_user(given.get(USER_VARIABLE, ""))
        workdir = os.path.abspath(given.get(WORKDIR_VARIABLE) or os.getcwd())
        with suppress(OSError):  # It exists; or it cannot, which each command will report.
            os.makedirs(workdir)
            os.chown(workdir, user.uid, user.gid)
        return cls(processes, workdir, user, _command_variables(given), _python())

    def user(self, operation: wire.Operation) -> User:
        return find_user(operation.user) if operation.user else self.default_user

    def path(self, path: str) -> str:
        if "\0" in path:
            raise OperationError(wire.FAILURE_KIND_INVALID, "A path cannot hold a NUL character.")
        return os.path.join(self.workdir, path) if path else self.workdir


def starting_variables() -> dict[str, str]:
    """The variables that this process was given, before Python or gRPC added any."""
    try:
        entries = _read_list("/proc/self/environ")
    except OSError:
        return dict(os.environ)
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


def _command_variables(given: Mapping[str, str]) -> dict[str, str]:
    variables = {
        name: value
        for name, value in given.items()
        if not name.startswith(AGENT_PREFIX) and (value or name not in LOADER_VARIABLES)
    }
    # A container runtime adds the HOME of the agent's user when the image names none.
    if variables.get("HOME") == find_user("").home:
        del variables["HOME"]
    for name, value in given.items():
        if name.startswith(COMMAND_PREFIX):
            variables[name.removeprefix(COMMAND_PREFIX)] = value
    return variables


def _python() -> tuple[str, ...]:
    # In a container the interpreter is an argument of its own loader, which only /proc shows.
    with suppress(OSError):
        arguments = _read_list("/proc/self/cmdline")
        if (loader := len(arguments) - len(sys.orig_argv)) > 0:
            return (*arguments[: loader + 1], "-I")
    return (sys.executable, "-I")


def _read_list(path: str) -> list[str]:
    with open(path, "rb") as file:
        return os.fsdecode(file.read()).split("\0")[:-1]
