"""The options that a command's process is spawned with, and the bash stub that reads a script from stdin."""

from typing import NamedTuple

from sandbox_agent.process.child import ChildProcess
from sandbox_agent.process.processes import ProcessManager
from sandbox_agent.process.users import User

Environment = tuple[tuple[str, str], ...]

_SCRATCH = "BASH_EXECUTION_STRING"
"""The variable in which `bash -c` keeps its script. A stub uses no other, so it leaves nothing behind."""

_READ_COUNT = f"read -r -N 8 {_SCRATCH}"
_READ = f"read -r -N ${_SCRATCH} {_SCRATCH}"
# Bash counts characters. To change its locale takes a while, and ASCII can do without.
_READ_TEXT = f"case ${_SCRATCH} in +*) {_READ};; *) LC_ALL=C {_READ};; esac"


def length_prefixed(script: str) -> bytes:
    """Encode a script as the stub reads it: an eight-character length, "+" if ASCII, and then the text."""
    text = script.encode() or b" "
    return (b"%+08d%b" if script.isascii() else b"%8d%b") % (len(text), text)


class SpawnOptions(NamedTuple):
    """All that a process is given when it starts, except its program."""

    user: User
    cwd: str
    env: Environment
    merge_output: bool
    has_input: bool

    def spawn(self, processes: ProcessManager, argv: list[str], *, piped: bool = False) -> ChildProcess:
        """Start a program. Its stdin is a pipe if the command has input or `piped` is set, else /dev/null."""
        return processes.spawn(
            argv,
            user=self.user,
            cwd=self.cwd,
            env=dict(self.env),
            stdin=piped or self.has_input,
            merge_output=self.merge_output,
        )

    def spawn_shell(self, processes: ProcessManager, shell: str) -> ChildProcess:
        """StartedProcess a bash that reads a script from its standard input, and runs it."""
        # Programs such as ripgrep read a pipe, even an empty one, where they would pass over /dev/null.
        redirect = "" if self.has_input else "exec </dev/null; "
        stub = f'{_READ_COUNT} && {_READ_TEXT} || exit; {redirect}SECONDS=0; eval -- "${_SCRATCH}"'
        return self.spawn(processes, [shell, "-c", stub], piped=True)
