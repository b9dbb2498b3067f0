"""Runs a model in a session."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal, Self, Unpack

from harness.agent.broadcast import Broadcast
from harness.agent.founding import WorkspaceChoice, found, new_session_id
from harness.agent.live import LiveSession, choose_tools
from harness.agent.outcome import Outcome
from harness.agent.provision import Provision
from harness.agent.refusals import telling_the_model
from harness.agent.sessions import Sessions
from harness.agent.settings import AgentOptions, Settings
from harness.context.builder import ContextBuilder, StandardBuilder
from harness.coordinator.intake import Intake
from harness.coordinator.journal import Journal, Observer
from harness.errors import UsageError
from harness.llm.adapter import ModelAdapter
from harness.llm.open import open_adapter
from harness.sandbox import Hooks, Sandbox, SandboxSpec
from harness.sandbox.lifetime import to_completion
from harness.session.events import Event, SessionOpened
from harness.session.inputs import CancelCall, Input, Stop, say
from harness.session.items import Configured
from harness.session.store import SessionStore
from harness.session.summary import Summary
from harness.text import valid_unicode
from harness.tools import Translator

STANDARD_TOOLS = ("Bash", "ViewImage", "SkillUse")


class Agent:
    """One session. `run` opens and closes it; inside `async with`, it stays open from run to run."""

    def __init__(
        self,
        model: str | ModelAdapter | None = None,
        *,
        sandbox: Sandbox | SandboxSpec | str | None = None,
        workspace: WorkspaceChoice = None,
        session: str | None = None,
        resume: bool = False,
        tools: Sequence[str | Translator] | None = None,
        store: SessionStore | None = None,
        builder: ContextBuilder | None = None,
        on_event: Observer | None = None,
        hooks: Hooks | None = None,
        **options: Unpack[AgentOptions],
    ) -> None:
        """
        model: WIRE:NAME, or an adapter of your own, which you close.
        sandbox: one to work in, which you close; or else the image or spec of one for the session to own.
        workspace: a folder to copy in. With none, the sandbox's workdir is the baseline of the patch.
            With False, nothing is copied in, not even the user's skills, and there is no patch.
        session: its id. With `resume`, go on with that stored session, whose settings are the defaults.
        tools: names of standard tools, and translators of your own. With none, all the standard ones.
        """
        if resume and session is None:
            raise UsageError("To resume, name the session.")
        if resume and (workspace is not None or isinstance(sandbox, SandboxSpec | str)):
            raise UsageError("A session that is resumed keeps its workspace and its sandbox's settings.")
        if unknown := options.keys() - AgentOptions.__optional_keys__:
            raise UsageError(f"Agent has no option named {min(unknown)}.")
        self.session = new_session_id(session)
        self._stored = resume
        self._model = model
        self._sandbox = sandbox
        self._workspace = workspace
        self._own_tools = [tool for tool in tools or () if not isinstance(tool, str)]
        self._options: dict[str, Any] = dict(options)
        if tools is not None:
            self._options["tools"] = _standard_names(tools)
        self._store = store
        self._builder = builder or StandardBuilder()
        self._events = Broadcast(on_event)
        self._hooks = hooks or Hooks()
        self._opening = asyncio.Lock()
        self._running = False
        self._live: LiveSession | None = None
        self._sessions: Sessions | None = None
        self._stack = contextlib.AsyncExitStack()

    async def __aenter__(self) -> Self:
        """Become the session's one writer. The sandbox starts with `start`, or the first run."""
        async with self._opening:
            if self._live is not None:
                raise UsageError(f"This agent already has session {self.session} open.")
            try:
                self._live = await self._open()
            except BaseException:
                await to_completion(self._stack.aclose())
                raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._live = None
        await to_completion(self._stack.aclose())

    async def run(self, prompt: str | None = None, *, id: str | None = None) -> Outcome:
        """Give the model a message, if any, and work until it is done.

        A model that fails, a spent budget and a stop are outcomes; what keeps the run from starting is
        raised. Cancelling the calling task stops the run cleanly, and cancels its commands.
        """
        message = None if prompt is None else say(prompt, id)
        if message is None and not self._stored:
            raise UsageError("A new session needs a prompt.")
        if self._running:
            raise UsageError("This agent is already running. Use `send` to steer it.")
        self._running = True
        try:
            async with contextlib.nullcontext() if self._live else self:
                if message is not None:
                    await self._deliver(message)
                return await self._opened().run()
        finally:
            self._running = False

    async def start(self) -> Sandbox:
        """Start the sandbox of an open session, with its files in it, ahead of the first run."""
        return await self._opened().start()

    async def wait_for_message(self) -> None:
        """Between the runs of an open session, wait until someone sends it a message. Then call `run`."""
        await self._opened().wait_for_message()

    def events(self) -> AsyncIterator[Event]:
        """The events from now until the session is next closed."""
        return self._events.subscribe()

    async def send(self, text: str, *, id: str | None = None) -> None:
        """Say something to the model, without waiting for its tools. One id is accepted once."""
        await self._deliver(say(text, id))

    async def stop(self, when: Literal["now", "idle"] = "now") -> None:
        """End the run: now, cancelling its calls, or once they have ended. The session can go on later."""
        await self._deliver(Stop(when=when))

    async def cancel(self, call_id: str) -> None:
        await self._deliver(CancelCall(call_id=call_id))

    def _opened(self) -> LiveSession:
        if self._live is None:
            raise UsageError("The session is not open. Use `async with agent:`.")
        return self._live

    async def _deliver(self, arrival: Input) -> None:
        async with self._opening:
            if self._live is None or self._sessions is None:
                async with Sessions(self._store) as sessions:
                    await sessions.store.post(self.session, arrival)
            else:
                live = self._live
                await self._sessions.store.post(self.session, arrival)
                await live.intake.collect()

    async def _open(self) -> LiveSession:
        stack = self._stack
        stack.callback(self._events.end)
        sessions = self._sessions = await stack.enter_async_context(Sessions(self._store))
        if self._stored:
            writer = await stack.enter_async_context(sessions.store.write(self.session))
            journal = Journal(writer, await sessions.store.read(self.session), self._events)
            settings, model = self._configure(Settings.of(journal.state.settings))
            if (stored := settings.stored()) != journal.state.settings:
                journal.record(Configured(at=time.time(), settings=stored))
        else:
            base = await asyncio.to_thread(found, self.session, self._sandbox, self._workspace, self._events)
            settings, model = self._configure(base)
            journal = await self._create(sessions, settings)

        lent = self._sandbox if isinstance(self._sandbox, Sandbox) else None
        intake = Intake(journal)
        hooks = telling_the_model(self._hooks, intake, journal.state)
        provision = Provision(self.session, settings, journal, self._events, hooks, lent)
        stack.push_async_callback(provision.release)
        live = LiveSession(
            session_id=self.session,
            settings=settings,
            journal=journal,
            intake=intake,
            provision=provision,
            model=model,
            own_tools=self._own_tools,
            builder=self._builder,
            events=self._events,
        )
        self._events(SessionOpened(at=time.time(), session=self.session, model=settings.model))
        await intake.catch_up(time.time())
        return live

    async def _create(self, sessions: Sessions, settings: Settings) -> Journal:
        first = Configured(at=time.time(), settings=settings.stored())
        folder = valid_unicode(settings.workspace.source or "") if settings.workspace else ""
        summary = Summary(model=settings.model, updated=first.at)
        await sessions.store.create(self.session, folder=folder, items=[first], summary=summary)
        self._stored = True
        journal: Journal | None = None

        async def forget_if_never_started() -> None:
            if journal is None or journal.state.sandbox is None:
                await sessions.remove(self.session, force=True)
                self._stored = False

        self._stack.push_async_callback(forget_if_never_started)
        writer = await self._stack.enter_async_context(sessions.store.write(self.session))
        journal = Journal(writer, [first], self._events)
        return journal

    def _configure(self, base: Settings) -> tuple[Settings, ModelAdapter]:
        """Lay the caller's choices over the settings, and refuse at once what could not work."""
        name = self._model or base.model
        if not name:
            raise UsageError("Name a model, as WIRE:NAME.")
        name = name if isinstance(name, str) else name.info.name
        settings = base.changed(**{**_left_behind(base.model, name), **self._options}, model=name)
        if self._model is None or isinstance(self._model, str):
            model = open_adapter(
                name,
                base_url=settings.base_url,
                effort=settings.effort,
                context_window=settings.context_window,
            )
            self._stack.push_async_callback(model.aclose)
        else:
            model = self._model
        if settings.max_cost is not None and not model.info.priced:
            raise UsageError(f"The price of {name} is not known, so a budget on cost could not be kept.")
        choose_tools(settings, self._own_tools)
        return settings, model


def _standard_names(tools: Sequence[str | Translator]) -> list[str]:
    names = [tool for tool in tools if isinstance(tool, str)]
    if unknown := set(names) - set(STANDARD_TOOLS):
        raise UsageError(
            f"There is no tool {min(unknown)!r}. The standard ones are {', '.join(STANDARD_TOOLS)}."
        )
    return names


def _left_behind(old_model: str, new_model: str) -> dict[str, None]:
    """Settings that belonged to the old model. One provider's key must never go to another's endpoint."""
    if old_model == new_model:
        return {}
    same_wire = old_model.partition(":")[0] == new_model.partition(":")[0]
    return dict.fromkeys(["context_window"] if same_wire else ["context_window", "effort", "base_url"])
