"""Every command, in the order of `farhand --help`. Only the chosen one's module is ever imported.

To add a command, write a function in a module of `farhand.commands`, and give it a line here. See
`farhand.calling` for what such a function may take, return and raise.
"""

from typing import NamedTuple


class Command(NamedTuple):
    function: str
    """MODULE:NAME, under `farhand.commands`."""
    summary: str
    failure: int | None = None
    """The exit status for every error, where the usual ones would be mistaken for something else."""
    takes_command: bool = False
    """Options end at the first argument, since those after it are another program's."""


class Group(NamedTuple):
    summary: str
    example: str
    commands: dict[str, Command]


COMMANDS: dict[str, Command | Group] = {
    "run": Command("run:run", "Give the agent a task, in a sandbox."),
    "exec": Command("execute:execute", "Run one command in a sandbox.", failure=125, takes_command=True),
    "resume": Command("run:resume", "Go on with a session."),
}
