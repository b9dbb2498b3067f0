"""The Bash tool, which runs a command in the sandbox."""

import shlex
from collections.abc import Sequence

from pydantic import Field

from harness.tools.base import Parameters, SystemText, Tool
from harness.tools.output import MAX_CHARACTERS, command_output
from harness.tools.translator import DEFAULT_WAIT, Invalid, Plan, ToolOutput
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire

DEFAULT_TIMEOUT = 30 * 60
MAX_TIMEOUT = 24 * 60 * 60
MAX_COMMAND_BYTES = 2 << 20
LOG_BYTES = 64 << 20
# The sandbox starts a log once output outgrows the head, so with this head, whatever is cut has a log.
HEAD_BYTES = MAX_CHARACTERS
# Far more than is shown, because cleaning can shrink thousands of redraws to one line.
TAIL_BYTES = 512 << 10


class BashArguments(Parameters):
    """The arguments of a Bash call."""

    command: SystemText
    timeout: float = Field(DEFAULT_TIMEOUT, gt=0, le=MAX_TIMEOUT, description="Seconds until it is killed")
    wait: float = Field(
        DEFAULT_WAIT, ge=0, description="Seconds until you get the output so far, if it has not ended"
    )


class Bash(Tool[BashArguments]):
    """Runs a shell command, and returns its output and exit code.

    Args:
        shell: The path of the sandbox's shell. If it is empty, as for an image with no shell, a command is
            split into words and run as one program.
    """

    name = "Bash"
    description = "Run a command in the sandbox. Returns stdout and stderr together, and the exit code."
    parameters = BashArguments

    def __init__(self, shell: str = "/bin/bash") -> None:
        self._shell = shell

    def plan(self, arguments: BashArguments) -> Plan | Invalid:
        """Return one command operation, or `Invalid` if the command is too long or cannot be split."""
        command = wire.Command(
            timeout_seconds=arguments.timeout,
            merge_output=True,
            head_bytes=HEAD_BYTES,
            tail_bytes=TAIL_BYTES,
            log_bytes=LOG_BYTES,
        )
        if problem := set_program(command, arguments.command, self._shell):
            return problem
        return Plan(arguments.command, [wire.Operation(command=command)], arguments.wait)

    def report(self, arguments: BashArguments, states: Sequence[OperationState]) -> ToolOutput:
        """Return the output so far, and how the command ended if it has."""
        return command_output(states[0])


def set_program(command: wire.Command, text: str, shell: str) -> Invalid | None:
    """Put what a model wrote in a command: as a script, or with no shell as words. Or say why not."""
    if len(text.encode()) > MAX_COMMAND_BYTES:
        return Invalid(f"Nothing ran: the command is over {MAX_COMMAND_BYTES >> 20} MiB. Split it up.")
    if shell:
        command.script = text
        return None
    try:
        command.argv.arguments.extend(shlex.split(text))
    except ValueError as error:
        return Invalid(f"Nothing ran: the command cannot be split into words. {error}.")
    return None
