"""The commands of a chat, which begin with a slash."""

import argparse
import re
import shlex
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple, NoReturn, get_args, get_type_hints

from typer.models import OptionInfo

from farhand.chat.conversation import Conversation
from farhand.chat.ports import ChatPorts
from farhand.commands import changes
from farhand.display import ending, terminal
from farhand.display.terminal import Line
from farhand.display.transcript import TranscriptRenderer
from farhand.options.base import flag_name
from harness import Sessions
from harness.errors import UsageError

_KEYS = {
    "Enter": "Send. The model gets it at once, while commands run on.",
    "Alt-Enter": "A new line, as is \\ then Enter. Pasting works too.",
    "Up, Ctrl-R": "Earlier messages.",
    "Ctrl-C": "Stop the turn, and keep the session. Twice: leave.",
    "Ctrl-D": "Leave.",
}


class SlashCommand(NamedTuple):
    """One command: what carries it out, and its argument and summary as /help shows them."""

    perform: Callable[[str], Awaitable[None]]
    argument: str
    summary: str


class _ApplyOptions(argparse.ArgumentParser):
    """Parses the options of /apply, which it takes from the declaration of `farhand apply`."""

    def __init__(self) -> None:
        super().__init__("/apply", add_help=False, allow_abbrev=False)
        for name, hint in get_type_hints(changes.apply, include_extras=True).items():
            match get_args(hint):
                case (kind, OptionInfo()) if kind is bool:
                    self.add_argument(flag_name(name), action="store_true")
                case (kind, OptionInfo(metavar=metavar)):
                    action = "append" if kind == list[str] | None else "store"
                    self.add_argument(flag_name(name), action=action, metavar=metavar)

    def read(self, text: str) -> argparse.Namespace:
        try:
            words = shlex.split(text)
        except ValueError as error:
            self.error(str(error))
        return self.parse_args(words)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. Write it as {' '.join(self.format_usage().split()[1:])}")


def is_command(text: str) -> bool:
    """Whether the text is a slash command. A path such as /etc/hosts is not, nor is indented text."""
    return re.fullmatch(r"/[a-z?]*( .*)?", text.rstrip()) is not None


class SlashCommands:
    """The table of slash commands, and what each does."""

    def __init__(
        self,
        conversation: Conversation,
        transcript: TranscriptRenderer,
        ports: ChatPorts,
        leave: Callable[[], None],
    ) -> None:
        self._conversation = conversation
        self._session = conversation.agent.session
        self._transcript = transcript
        self._leave = leave
        self._listed: list[str] = []
        """The calls that /cancel last numbered. One that ends must not hand its number to another."""
        self.table = {
            "/diff": SlashCommand(
                self._diff, "[stat] [all]", "Show what is not yet applied, or all that changed."
            ),
            "/apply": SlashCommand(
                self._apply, "[OPTION…]", "Write that to your folder. --undo takes it back."
            ),
            "/fork": SlashCommand(self._fork, "[TURN]", "Branch the session, as of now or of a turn."),
            "/forward": SlashCommand(
                ports.forward, "[PORT]", "Open a server of the sandbox to your browser."
            ),
            "/cancel": SlashCommand(self._cancel, "[N|all]", "Cancel a running call. The turn goes on."),
            "/continue": SlashCommand(self._continue, "", "Go on after a stop, a failure or a spent budget."),
            "/cost": SlashCommand(self._cost, "", "Show the turns, tokens and cost so far."),
            "/help": SlashCommand(self._help, "", "Show the commands and keys."),
            "/exit": SlashCommand(self._exit, "", "Leave. The session can be resumed."),
        }

    async def perform(self, text: str) -> None:
        """Carry out a line such as "/diff stat". Raises UsageError for an unknown command or argument."""
        name, _, argument = text.strip().partition(" ")
        name = {"/": "/help", "/?": "/help", "/quit": "/exit"}.get(name, name)
        if (command := self.table.get(name)) is None:
            raise UsageError(f"There is no {name}; see /help. To send it as a message, put a space first.")
        if argument and not command.argument:
            raise UsageError(f"{name} takes no argument.")
        await command.perform(argument.strip())

    def described(self, start: str = "/") -> Iterator[Line]:
        """A line of help for each command that begins with `start`."""
        for name, command in self.table.items():
            if name.startswith(start):
                yield _entry(f"{name} {command.argument}", command.summary)

    async def _diff(self, argument: str) -> None:
        if not (given := {word.lstrip("-") for word in argument.split()}) <= {"stat", "all"}:
            raise UsageError("Write it as /diff, /diff stat or /diff all.")
        self._check_started()
        await changes.diff(self._session, stat="stat" in given, whole="all" in given)

    async def _apply(self, argument: str) -> None:
        options = _ApplyOptions().read(argument)
        self._check_started()
        await changes.apply(self._session, **vars(options))

    async def _fork(self, turn: str) -> None:
        if turn and not re.fullmatch(r"[0-9]{1,9}", turn):
            raise UsageError("Write it as /fork, or with a turn's number: /fork 3")
        self._check_started()
        async with Sessions() as sessions:
            fork = await sessions.fork(self._session, at=int(turn) if turn else None)
        terminal.stdout.print("Forked. To talk to the fork: ", ("bold", f"farhand chat --resume {fork}"))

    async def _cancel(self, which: str) -> None:
        running = self._transcript.running
        numbered = {str(number): call_id for number, call_id in enumerate(self._listed, 1)}
        if not running:
            terminal.note("No call is running.")
        elif which == "all" or (not which and len(running) == 1):
            for call_id in list(running):
                await self._conversation.agent.cancel(call_id)
        elif (chosen := numbered.get(which)) in running:
            await self._conversation.agent.cancel(chosen)
        else:
            self._listed = list(running)
            terminal.stdout.print_lines(
                [("bold", f"  /cancel {number}  "), call.label]
                for number, call in enumerate(running.values(), 1)
            )
            terminal.stdout.print(("bold", "  /cancel all"))

    async def _continue(self, _: str) -> None:
        if self._conversation.running and not self._conversation.stopping:
            terminal.note("The agent is working already.")
        else:
            self._conversation.request_run()

    async def _cost(self, _: str) -> None:
        async with Sessions() as sessions:
            terminal.stdout.print(ending.spending((await sessions.state(self._session)).spent))

    async def _help(self, _: str) -> None:
        terminal.stdout.print_lines([*self.described(), [], *(_entry(*key) for key in _KEYS.items())])

    async def _exit(self, _: str) -> None:
        self._leave()

    def _check_started(self) -> None:
        if not self._conversation.started:
            raise UsageError("The sandbox is still starting.")


def _entry(name: str, summary: str) -> Line:
    return [("cyan", f"  {name:<20}"), ("dim", summary)]
