"""What a command's process starts with, and how a shell that has already started is given a script."""

from collections.abc import Sequence
from typing import NamedTuple

from sandbox_agent.child import Child
from sandbox_agent.processes import Processes
from sandbox_agent.users import User

Environment = tuple[tuple[str, str], ...]

SCRATCH = "BASH_EXECUTION_STRING"
"""The variable in which `bash -c` keeps its script. A stub uses no other, so it leaves nothing behind."""

_READ_COUNT = f"read -r -N 8 {SCRATCH}"
_READ = f"read -r -N ${SCRATCH} {SCRATCH}"
# Bash counts characters. To change its locale takes a while, and ASCII can do without.
_READ_TEXT = f"case ${SCRATCH} in +*) {_READ};; *) LC_ALL=C {_READ};; esac"


def counted(script: str) -> bytes:
    """A script as a stub reads it."""
    text = script.encode() or b" "
    return (b"%+08d%b" if script.isascii() else b"%8d%b") % (len(text), text)


class Launch(NamedTuple):
    """All that a process is given when it starts, but for its program."""

    user: User
    cwd: str
    env: Environment
    merge_output: bool
    has_input: bool

    def spawn(
        self, processes: Processes, argv: list[str], *, piped: bool = False, pass_fds: Sequence[int] = ()
    ) -> Child:
        return processes.spawn(
            argv,
            user=self.user,
            cwd=self.cwd,
            env=dict(self.env),
            stdin=piped or self.has_input,
            merge_output=self.merge_output,
            pass_fds=pass_fds,
        )

    def spawn_shell(self, processes: Processes, shell: str) -> Child:
        return self.spawn(processes, [shell, "-c", self.stub()], piped=True)

    def stub(self, *first: str) -> str:
        """Bash that reads a script from its standard input, and runs it.

        `first` runs when the script has come. If any of it fails, the shell exits with the text unread.
        """
        # Programs such as ripgrep read a pipe, even an empty one, where they would pass over /dev/null.
        redirect = "" if self.has_input else "exec </dev/null; "
        read = " && ".join([_READ_COUNT, *first, _READ_TEXT])
        return f'{read} || exit; {redirect}SECONDS=0; eval -- "${SCRATCH}"'
