"""The Terminal tool, which runs an interactive program in the sandbox and shows the model its screen."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated

from pydantic import AfterValidator

from harness.text import harmless
from harness.tools.base import Parameters, Tool
from harness.tools.bash import set_program
from harness.tools.keys import encode_keys
from harness.tools.output import MAX_CHARACTERS, exit_status, succeeded, text_output, unfinished_output
from harness.tools.translator import DEFAULT_WAIT, Invalid, Plan, ToolOutput
from sandbox_agent.shared.resources import MAX_INPUT_BYTES, MAX_NAME_CHARACTERS, MAX_PAUSES, is_valid_name
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire

COLUMNS, ROWS = 120, 40
MAX_WAIT = 600

_ADVICE = {
    wire.FAILURE_KIND_NO_RESOURCE: "No terminal has this name. A restart ends them all. Give `command`.",
    wire.FAILURE_KIND_NAME_TAKEN: "This name is in use. Leave `command` out to type there, or use another.",
}


def _check_wait(seconds: float) -> float:
    if not 0 <= seconds <= MAX_WAIT:
        raise ValueError(f"it is 0 to {MAX_WAIT} seconds")
    return seconds


class TerminalArguments(Parameters):
    """The arguments of a Terminal call. Their limits stay out of the schema, which every request pays for."""

    name: str
    command: str = ""
    keys: str = ""
    wait: Annotated[float, AfterValidator(_check_wait)] = 10


class TerminalTool(Tool[TerminalArguments]):
    """Starts a program on a named terminal, or types into it, and returns the screen once that has settled.

    Args:
        shell: The path of the sandbox's shell. If it is empty, a command is split into words.
    """

    name = "Terminal"
    description = (
        "For interactive programs. Starts `command` on a named terminal and/or types `keys`: text, <Enter>, "
        "<Esc>, <Tab>, <Up>, <C-c>, etc. Returns the screen once it settles, or after `wait` seconds. "
        "With only `name`, waits for more."
    )
    parameters = TerminalArguments

    def __init__(self, shell: str = "/bin/bash") -> None:
        self._shell = shell

    def plan(self, arguments: TerminalArguments) -> Plan | Invalid:
        """Return one operation, or `Invalid` if the name, the keys or the command cannot be used."""
        if not is_valid_name(arguments.name):
            return Invalid(f"Nothing ran: a name has 1 to {MAX_NAME_CHARACTERS} printable characters.")
        bursts = encode_keys(arguments.keys)
        if len(keys := b"".join(bursts)) > MAX_INPUT_BYTES:
            return Invalid(
                f"Nothing ran: the keys are over {MAX_INPUT_BYTES >> 10} KiB. Write a file instead."
            )
        drive = wire.DriveTerminal(wait_seconds=arguments.wait)
        drive.pauses.extend(accumulate(map(len, bursts[:-1][:MAX_PAUSES])))
        drive.open.ref.name = arguments.name
        if arguments.command.strip():
            drive.open.terminal.columns, drive.open.terminal.rows = COLUMNS, ROWS
            if problem := set_program(drive.open.command, arguments.command, self._shell):
                return problem
        title = f"{arguments.name}: {' '.join(filter(None, (arguments.command, arguments.keys))) or '(wait)'}"
        return Plan(title, [wire.Operation(input=keys, drive_terminal=drive)], arguments.wait + DEFAULT_WAIT)

    def report(self, arguments: TerminalArguments, states: Sequence[OperationState]) -> ToolOutput:
        """Return the screen, and a last line that says whether the program waits, works or has ended."""
        result = states[0].result
        if result is not None and (advice := _ADVICE.get(result.failure.kind)):
            return text_output(f"Nothing ran. {advice}", is_error=True)
        if result is None or not result.HasField("resource"):
            return unfinished_output(states[0])
        terminal = result.resource
        screen = terminal.screen
        shown = harmless(screen.text)[-MAX_CHARACTERS:]
        cursor = f" Cursor: line {screen.row + 1}, column {screen.column + 1}." if screen.is_alternate else ""
        if terminal.HasField("end"):
            status = f"Ended. {exit_status(wire.Command(), terminal.end)}"
        elif terminal.settled:
            status = f"Waiting for keys (pid {terminal.pid}).{cursor}"
        else:
            news = "Not settled" if screen.has_news else "Nothing new"
            status = (
                f"{news} after {arguments.wait:g} s. It runs on (pid {terminal.pid}), and will not wake you."
            )
        failed = terminal.HasField("end") and not succeeded(terminal.end)
        return text_output(f"{shown}\n[{status}]" if shown else f"[{status}]", is_error=failed)
