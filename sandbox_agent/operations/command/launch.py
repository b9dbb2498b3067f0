"""What a command's process starts with, and how a shell that has already started is given a script."""

from typing import NamedTuple

from sandbox_agent.process.child import Child
from sandbox_agent.process.processes import Processes
from sandbox_agent.process.users import User

Environment = tuple[tuple[str, str], ...]

_SCRATCH = "BASH_EXECUTION_STRING"
"""The variable in which `bash -c` keeps its script. A stub uses no other, so it leaves nothing behind."""

_READ_COUNT = f"read -r -N 8 {_SCRATCH}"
_READ = f"read -r -N ${_SCRATCH} {_SCRATCH}"
# Bash counts characters. To change its locale takes a while, and ASCII can do without.
_READ_TEXT = f"case ${_SCRATCH} in +*) {_READ};; *) LC_ALL=C {_READ};; esac"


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

    def spawn(self, processes: Processes, argv: list[str], *, piped: bool = False) -> Child:
        return processes.spawn(
            argv,
            user=self.user,
            cwd=self.cwd,
            env=dict(self.env),
            stdin=piped or self.has_input,
            merge_output=self.merge_output,
        )

    def spawn_shell(self, processes: Processes, shell: str) -> Child:
        """Start a bash that reads a script from its standard input, and runs it."""
        # Programs such as ripgrep read a pipe, even an empty one, where they would pass over /dev/null.
        redirect = "" if self.has_input else "exec </dev/null; "
        stub = f'{_READ_COUNT} && {_READ_TEXT} || exit; {redirect}SECONDS=0; eval -- "${_SCRATCH}"'
        return self.spawn(processes, [shell, "-c", stub], piped=True)
