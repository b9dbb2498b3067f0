"""Joins the prompt to a session: handles each entered line and Ctrl-C, and supplies the status lines."""

import asyncio
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from farhand import status
from farhand.chat.conversation import Conversation
from farhand.chat.ports import ChatPorts
from farhand.chat.prompt import Prompt
from farhand.chat.slash import SlashCommands, is_command
from farhand.chat.view import ChatView
from farhand.commands import changes
from farhand.display import ending, terminal, words
from farhand.display.terminal import Line
from harness import Agent, HarnessError, Outcome
from harness.concurrency import in_thread
from harness.text import one_line
from sandbox_agent.shared.tasks import stop

_ANSWERS = {"y": True, "yes": True, "n": False, "no": False}
_FRAME_SECONDS = 0.1


class Chat:
    """One interactive session: its agent, prompt, view and slash commands. It is the prompt's listener."""

    def __init__(self, arguments: Mapping[str, Any], *, apply: bool) -> None:
        """`arguments` are the agent's. With `apply`, each run that succeeds is applied."""
        self.view = ChatView(lambda: self._prompt.redraw(), lambda: self._prompt.draft)
        self.agent = Agent(**arguments, on_event=self.view, hooks=self.view.hooks())
        self.conversation = Conversation(self.agent, self._finished)
        self.has_spoken = False
        self._ports = ChatPorts(lambda: self.agent.current_sandbox if self.conversation.started else None)
        self._commands = SlashCommands(
            self.conversation, self.view.transcript, self._ports, lambda: self._prompt.close()
        )
        self._prompt: Prompt = Prompt(self, self._commands.table)
        self._apply = apply
        self._lines: asyncio.Queue[tuple[str, str | None]] = asyncio.Queue()
        """What was entered, each with its id as a message, or with None if it is a command."""
        self._next_interrupt_leaves = False
        """The last key was Ctrl-C."""
        self._checkpoint: str | None = None

    async def run_prompt(self, answering: asyncio.Task[NoReturn]) -> None:
        """Run the prompt until the user leaves, or until `answering` fails."""
        helpers = list(
            map(asyncio.create_task, (self._process_lines(), self._animate(), self._ports.watch()))
        )
        prompting = asyncio.create_task(self._prompt.run())
        try:
            done, _ = await asyncio.wait([prompting, answering, *helpers], return_when="FIRST_COMPLETED")
            if done == {prompting}:
                # A line that was entered just before Ctrl-D still counts.
                await self._lines.join()
        finally:
            await stop([prompting, *helpers])
            self._answer(False)
        for task in done:
            task.result()

    def say(self, text: str) -> None:
        """Queue a message for the agent."""
        message_id = uuid.uuid4().hex
        self.has_spoken = True
        self.view.queued[message_id] = text
        self._lines.put_nowait((text, message_id))

    # ---- PromptListener ----

    def above(self) -> Sequence[Line]:
        lines = self.view.live_lines(working=self._working)
        waiting = "held until /continue" if self.conversation.paused else "queued"
        lines += ([("dim", f"{waiting}: {one_line(text)}")] for text in self.view.queued.values())
        if question := self.view.question:
            lines.append([("yellow", question.text), ("bold", " y"), " or ", ("bold", "n"), ", then Enter"])
        return lines

    def below(self, draft: str) -> Sequence[Line]:
        if is_command(draft) and (matching := list(self._commands.described(draft.split()[0]))):
            return matching
        if self._next_interrupt_leaves:
            return [[("yellow", f"  {'Stopping. ' * self.conversation.stopping}Ctrl-C again leaves.")]]
        spent = self.view.spent
        facts = ["Enter steers, Ctrl-C stops" if self.conversation.running else "/help", self.view.model]
        if spent.turns:
            facts.append(words.count(spent.turns, "turn"))
        if spent.cost:
            facts.append(words.dollars(spent.cost))
        return [[("dim", "  " + " · ".join(facts))]]

    def edited(self, draft: str) -> None:
        self._next_interrupt_leaves = False
        if self.view.question and not draft:
            self.view.question.can_answer = True

    def entered(self, text: str) -> bool:
        question, answer = self.view.question, _ANSWERS.get(text.strip().lower())
        if question and answer is not None:
            if question.can_answer:
                self._answer(answer)
            return False
        if is_command(text):
            self._lines.put_nowait((text, None))
        else:
            self.say(text.removeprefix(" ") if text.startswith(" /") else text)
        return True

    def interrupted(self) -> None:
        if self._next_interrupt_leaves:
            self._prompt.close()
        elif self._prompt.draft and not self.conversation.running:
            self._prompt.clear_draft()
        else:
            self._next_interrupt_leaves = True
            self._answer(False)
            self.conversation.stop(pause=bool(self.view.queued))

    # ---- Internals ----

    @property
    def _working(self) -> bool:
        return self.conversation.running or not self.conversation.started

    def _answer(self, allowed: bool) -> None:
        if (question := self.view.question) and not question.answer.done():
            question.answer.set_result(allowed)

    async def _process_lines(self) -> NoReturn:
        """Carry out entered lines one at a time, so that they take effect in the order typed."""
        while True:
            text, message_id = await self._lines.get()
            try:
                if message_id is None:
                    terminal.stdout.print_lines([[], [("dim", f"> {text.strip()}")]])
                    await self._commands.perform(text)
                else:
                    await self.conversation.say(text, message_id)
            except (HarnessError, OSError) as error:
                self.view.queued.pop(message_id or "", None)
                terminal.error(str(error))
            finally:
                self._lines.task_done()

    async def _animate(self) -> NoReturn:
        """Redraw while the agent works. An idle terminal is left alone, for scrolling and selecting text."""
        while True:
            was_working = self._working
            await asyncio.sleep(_FRAME_SECONDS)
            if was_working or self._working:
                self._prompt.redraw()

    async def _finished(self, outcome: Outcome) -> None:
        is_new, self._checkpoint = outcome.checkpoint != self._checkpoint, outcome.checkpoint
        workspace = outcome.workspace
        unapplied = workspace is not None and await in_thread(workspace.has_unapplied_files)
        if outcome.check or (is_new and (outcome.changes or outcome.commits or outcome.left_behind)):
            terminal.stdout.print_lines(ending.summary(outcome))
            if unapplied and not self._apply:
                terminal.note("/diff shows the changes, and /apply writes them to your folder.")
        if outcome.reason:
            (terminal.error if outcome.status == "failed" else terminal.warn)(outcome.reason)
            terminal.note("Say what to do next, or /continue.")
        if self._apply and unapplied and ending.exit_status(outcome) == status.FINISHED:
            try:
                await changes.apply(self.agent.session)
            except HarnessError as error:
                terminal.error(str(error))
