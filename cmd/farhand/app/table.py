"""Every command, in the order of `farhand --help`. Only the chosen one's module is ever imported.

To add a command, write a function in a module of `farhand.commands`, and give it a line here. See
`farhand.app.dispatch` for what such a function may take, return and raise.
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
    rescues_work: bool = False
    """On a full disk, it gets the room that the session store has set aside."""


class Group(NamedTuple):
    summary: str
    example: str
    commands: dict[str, Command]


COMMANDS: dict[str, Command | Group] = {
    "run": Command("run:run", "Give the agent a task, in a sandbox."),
    "chat": Command("chat:chat", "Talk to the agent, and steer it while its tools run."),
    "demo": Command("demo:demo", "Watch a whole session, with a scripted model and no key."),
    "resume": Command("run:resume", "Go on with a session."),
    "fork": Command("sessions:fork", "Branch a session, as of any turn."),
    "send": Command("steer:send", "Send a message to a session."),
    "stop": Command("steer:stop", "Stop a session, or cancel one of its calls."),
    "diff": Command("changes:diff", "Show what a session changed that is not yet applied."),
    "apply": Command("changes:apply", "Write a session's changes to your folder.", rescues_work=True),
    "sessions": Command("sessions:sessions", "List sessions."),
    "show": Command("show:show", "Show a session's history."),
    "rm": Command("sessions:remove", "Delete sessions."),
    "batch": Command("batch:batch", "Run many tasks from a file, and score them."),
    "exec": Command("execute:execute", "Run one command in a sandbox.", failure=125, takes_command=True),
    "image": Group(
        "Build, list and check images.",
        "farhand image build --with nodejs --tag my-project:dev",
        {
            "build": Command("image:build", "Build an image."),
            "list": Command("image:list_built", "List the images that Farhand has built."),
            "check": Command("image:check", "Say what works in an image."),
        },
    ),
    "sandbox": Group(
        "Keep sandboxes of your own, and clean up.",
        "farhand exec --sandbox $(farhand sandbox up) -- uname -a",
        {
            "up": Command("sandbox:up", "Start a sandbox, and print its id."),
            "cp": Command("sandbox:copy", "Copy files into or out of a sandbox."),
            "list": Command("inventory:list_all", "List sandboxes."),
            "rm": Command("inventory:remove", "Remove sandboxes."),
            "prune": Command("prune:prune", "Remove stopped sandboxes and outdated builds."),
        },
    ),
    "mcp": Command("mcp:serve", "Serve a sandbox's tools to an MCP client."),
    "bench": Command("bench:bench", "Time your own image and engine."),
    "doctor": Command("doctor:doctor", "Check that this machine can run sessions."),
}
