"""What can be done to stored sessions without running a model."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Self

from pydantic import JsonValue

from harness.agent.labels import OWNER_LABEL, SESSION_LABEL
from harness.agent.names import new_folder_name, new_session_id, placed
from harness.agent.settings import Settings
from harness.coordinator.fork import plan_fork
from harness.coordinator.state import State
from harness.errors import HarnessError
from harness.sandbox import (
    SandboxInfo,
    list_sandboxes,
    prune_sandboxes,
    remove_sandbox,
    remove_snapshot,
    snapshot_sandbox,
)
from harness.sandbox.lifetime import to_completion
from harness.session.events import Event, events_of
from harness.session.items import Attached, Configured, Item
from harness.session.sqlite import SqliteStore
from harness.session.store import Branch, SessionStore
from harness.workspace import Workspace

logger = logging.getLogger(__name__)


class UnappliedWorkError(HarnessError):
    """Removing the session would lose changes that exist nowhere else."""

    retry_safe = True


class Sessions:
    """Use it with `async with`. It closes the default store; one that you give it stays open."""

    def __init__(self, store: SessionStore | None = None) -> None:
        self.store: SessionStore = SqliteStore() if store is None else store
        self._owns_store = store is None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._owns_store:
            await self.store.aclose()

    async def events(self, session_id: str) -> list[Event]:
        """The stored history, as the events that it ran as."""
        return [event for item in await self.store.read(session_id) for event in events_of(item)]

    async def state(self, session_id: str) -> State:
        return State.of(await self.store.read(session_id))

    async def workspace(self, session_id: str) -> Workspace | None:
        """The session's checkpoints, for `diff` and `apply`. None if it has none."""
        return _workspace(await self.state(session_id))

    async def fork(self, session_id: str, *, at: int | None = None, new_id: str | None = None) -> str:
        """Make a session with the history and the workspace as of a turn, and return its id."""
        # Cut short, it would leave a snapshot that no session names, or a session without its files.
        return await to_completion(self._fork(session_id, at, new_session_id(new_id)))

    async def remove(self, session_id: str, *, force: bool = False) -> None:
        """Delete a session with its sandboxes and checkpoints.

        Unapplied work needs `force`. So does a session that cannot be read, or whose engine is out of reach.
        """
        async with self.store.write(session_id):
            settings = None
            with _unless_forced(force, f"Any sandbox or checkpoints of session {session_id} stay behind."):
                history = await self.store.read(session_id)
                state = State.of(history)
                settings = Settings.recalled(state.settings)
            if settings is not None:
                if not force and (reason := await asyncio.to_thread(_work_at_risk, session_id, state)):
                    raise UnappliedWorkError(f"{reason}, or lose them with --force.")
                with _unless_forced(force, f"Any sandbox or snapshot of session {session_id} stays behind."):
                    await _clear_engine(settings, history)
                await asyncio.to_thread(settings.remove_folder)
        await self.store.remove(session_id)

    async def prune(
        self,
        engine: str = "docker",
        *,
        force: bool = False,
        engine_options: Mapping[str, JsonValue] | None = None,
    ) -> list[SandboxInfo]:
        """Remove stopped sandboxes, but never an open session's. Those with unapplied work need `force`."""
        stored = {info.id: info for info in await self.store.sessions()}
        spare = set()
        for box in await list_sandboxes(engine, engine_options=engine_options):
            info = stored.get(box.labels.get(SESSION_LABEL, ""))
            if info and (info.live or (not force and await self._may_hold_work(info.id))):
                spare.add(box.id)
        return await prune_sandboxes(engine, spare=spare, engine_options=engine_options)

    async def _may_hold_work(self, session_id: str) -> bool:
        try:
            return bool(await asyncio.to_thread(_work_at_risk, session_id, await self.state(session_id)))
        except HarnessError as error:
            logger.warning("The sandbox of session %s is kept. %s", session_id, error)
            return True

    async def _fork(self, session_id: str, at: int | None, new_id: str) -> str:
        history = await self.store.read(session_id)
        parent = State.of(history)
        plan = plan_fork(session_id, history, at, time.time())
        inherited = await asyncio.to_thread(Settings.recalled(parent.settings).with_private)
        settings = _fork_settings(inherited, new_folder_name(new_id))
        try:
            if plan.forked.checkpoint is not None and (workspace := _workspace(parent)):
                workdir = (settings.workspace or workspace.spec).workdir
                await asyncio.to_thread(
                    workspace.fork, settings.checkpoints_folder, plan.forked.checkpoint, workdir=workdir
                )
            if plan.latest and parent.sandbox and parent.sandbox.ticket:
                settings = settings.changed(snapshot=await snapshot_sandbox(parent.sandbox.ticket))
            await asyncio.to_thread(settings.save_private)
            await self.store.create(
                new_id,
                folder=(await self.store.info(session_id)).folder,
                items=[*plan.items, Configured(at=plan.forked.at, settings=settings.stored())],
                summary=plan.summary,
                branch=Branch(session_id, plan.shared),
            )
        except BaseException:
            await asyncio.to_thread(settings.remove_folder)
            await _remove_snapshot(settings)
            raise
        if plan.behind:
            logger.warning(
                "The fork may lack what the last commands of session %s changed: no checkpoint holds it.",
                session_id,
            )
        return new_id


@contextmanager
def _unless_forced(force: bool, loss: str) -> Iterator[None]:
    try:
        yield
    except HarnessError as error:
        if not force:
            error.args = (f"{error} To remove the session all the same, use --force.",)
            raise
        logger.warning("%s %s", loss, error)


def _workspace(state: State) -> Workspace | None:
    if state.checkpoint is None:
        return None
    return Workspace(Settings.recalled(state.settings).checkpoints_folder)


def _work_at_risk(session_id: str, state: State) -> str | None:
    """What removing the session would lose, and how to keep it."""
    workspace = _workspace(state)
    if workspace is None or workspace.spec.mode == "mount":
        return None
    if state.unsaved:
        return (
            f"Session {session_id} may have changes that are only in its sandbox. "
            f"Save them with `farhand resume {session_id}`"
        )
    if workspace.has_unapplied():
        return (
            f"Session {session_id} has changes that were not applied. "
            f"Keep them with `farhand apply {session_id}`"
        )
    return None


def _fork_settings(parent: Settings, folder_name: str) -> Settings:
    """A fork gets a copy of a mounted workspace, so that the parent's files never change."""
    workspace = parent.workspace
    if workspace is not None:
        if workspace.mode == "mount":
            workspace = dataclasses.replace(workspace, mode="copy")
        workspace = placed(workspace, parent.sandbox.engine, folder_name)
    return parent.changed(workspace=workspace, folder_name=folder_name, snapshot=None)


async def _clear_engine(settings: Settings, history: Sequence[Item]) -> None:
    """Sandboxes are found by label, since history lacks one whose host was killed while it started."""
    tickets = [item.ticket for item in history if isinstance(item, Attached)]
    if tickets and not any(tickets):
        return  # Its host lent them all.
    engine, options = settings.sandbox.engine, settings.sandbox.engine_options
    labels = {OWNER_LABEL: settings.folder_name}
    for box in await list_sandboxes(engine, labels=labels, engine_options=options):
        await remove_sandbox(box.id, engine, engine_options=options)
    await _remove_snapshot(settings)


async def _remove_snapshot(settings: Settings) -> None:
    if settings.snapshot is not None:
        spec = settings.sandbox
        await remove_snapshot(settings.snapshot, spec.engine, engine_options=spec.engine_options)
