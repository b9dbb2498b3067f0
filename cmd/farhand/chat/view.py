"""Shows a chat's events, and holds the question about a network host that awaits the user's answer."""

import asyncio
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from farhand.chat.markdown import MarkdownStyler
from farhand.display import terminal, words
from farhand.display.session import SessionDisplay
from farhand.display.terminal import Line, TerminalStream
from harness.coordinator.state import Spent
from harness.llm.types import Usage
from harness.session import events

_RECALLED_TURNS = 5


@dataclass(slots=True)
class HostQuestion:
    """A sandbox's request to reach a host."""

    text: str
    answer: asyncio.Future[bool]
    can_answer: bool
    """False while the input holds text that was begun before the question appeared."""


class ChatView(SessionDisplay):
    """A chat's display. The prompt draws the status lines, so this only says when they have changed."""

    def __init__(self, redraw: Callable[[], None], draft: Callable[[], str]) -> None:
        super().__init__()
        self.model = ""
        self.spent = Spent()
        self.question: HostQuestion | None = None
        self.queued: dict[str, str] = {}
        """Messages that were entered and are not yet in the transcript, by id."""
        self._redraw = redraw
        self._draft = draft
        self._styler = MarkdownStyler()

    def recall(self, history: Sequence[events.Event], spent: Spent) -> None:
        """Print the last turns of a stored session."""
        turns = [index for index, event in enumerate(history) if isinstance(event, events.TurnBegan)]
        start = turns[-_RECALLED_TURNS] if len(turns) > _RECALLED_TURNS else 0
        if start:
            terminal.note(f"{words.count(len(turns) - _RECALLED_TURNS, 'earlier turn')}: see `farhand show`.")
        self.transcript.recall(history[:start])
        for event in history[start:]:
            if isinstance(event, events.TurnBegan):
                self._styler = MarkdownStyler()
            self._print(self.transcript.read(event))
        self.spent = spent

    def live_lines(self, *, working: bool) -> list[Line]:
        """The unfinished line of the reply, and with `working` the running calls."""
        reply = self._paragraph()
        # What has scrolled off the screen could not be erased.
        columns, rows = shutil.get_terminal_size()
        lines: list[Line] = [self._styler.partial(reply[-columns * rows // 4 :]), []] if reply else [[]]
        return [*lines, *self._lines()] if working else lines

    def _show(self, event: events.Event) -> None:
        match event:
            case events.SessionOpened():
                self.model = event.model
            case events.UserSaid():
                self.queued.pop(event.id, None)
            case events.ModelReplied():
                self.spent = self.spent.plus(event.usage, event.cost, turns=1)
            case events.Billed():
                self.spent = self.spent.plus(event.usage, event.cost, turns=0)
            case events.ContextChanged():
                self.spent = self.spent.plus(Usage(), event.cost, turns=0)
        super()._show(event)
        if isinstance(event, events.TurnBegan | events.Retrying):
            self._styler = MarkdownStyler()
        self._redraw()

    def _print(self, lines: Sequence[Line]) -> None:
        terminal.stdout.print_lines(map(self._styled, lines))

    def _styled(self, line: Line) -> Line:
        """Only a reply's lines come with no style."""
        match line:
            case [str(text)]:
                return self._styler.whole(text)
        return line

    def _draw_on(self, stream: TerminalStream) -> None:
        self._redraw()

    async def _ask_host(self, host: str, port: int) -> bool:
        answer: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        text = f"A command wants to reach {host} (port {port}). Allow it?"
        self.question = HostQuestion(text, answer, can_answer=not self._draft())
        self._redraw()
        try:
            if allowed := await answer:
                terminal.note(f"Allowed {host} (port {port}) until you leave.")
            return allowed
        finally:
            self.question = None
            self._redraw()
