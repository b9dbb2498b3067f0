"""Where operations happen: the sandbox's folder, its default user, and its processes and their limits."""

import os
import stat
from contextlib import suppress
from dataclasses import dataclass

from sandbox_agent.process.cgroup import Cgroup
from sandbox_agent.process.processes import Processes
from sandbox_agent.process.users import User, find_user
from sandbox_agent.shared.failure import OperationError
from sandbox_agent.wire import sandbox_pb2 as wire


@dataclass(frozen=True, slots=True)
class Site:
    processes: Processes
    cgroup: Cgroup
    workdir: str
    default_user: User
    own_workdir: bool = False
    """The workdir is no folder of the host's, so its owner may be changed."""

    def user(self, operation: wire.Operation) -> User:
        return find_user(operation.user) if operation.user else self.default_user

    def path(self, path: str) -> str:
        if "\0" in path:
            raise OperationError(wire.FAILURE_KIND_INVALID, "A path cannot hold a NUL character.")
        return os.path.join(self.workdir, path) if path else self.workdir

    def make_workdir(self) -> None:
        """Make it if it is missing. If it is new, or the engine made it empty, it is the default user's."""
        with suppress(OSError):  # Each operation that needs the folder will report it.
            is_ours = self.own_workdir or not os.path.exists(self.workdir)
            os.makedirs(self.workdir, exist_ok=True)
            status = os.stat(self.workdir)
            is_roots_alone = status.st_uid == 0 and not status.st_mode & stat.S_IWOTH
            if is_ours and is_roots_alone and self.default_user.foreign and not os.listdir(self.workdir):
                os.chown(self.workdir, self.default_user.uid, self.default_user.gid)


def starting_variables() -> dict[str, str]:
    """The variables that this process was given, before Python or gRPC added any."""
    try:
        return variables_of(os.getpid())
    except OSError:
        return dict(os.environ)


def variables_of(pid: int) -> dict[str, str]:
    with open(f"/proc/{pid}/environ", "rb") as file:
        entries = os.fsdecode(file.read()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}
