"""What can be done to stored sessions without running a model."""

import asyncio
import dataclasses
import shutil
import time
from collections.abc import Mapping, Sequence
from typing import Self

from pydantic import JsonValue

from harness.agent.founding import new_folder_name, new_session_id, placed
from harness.agent.settings import Settings
from harness.coordinator.fork import plan_fork
from harness.coordinator.state import State
from harness.errors import HarnessError
from harness.home import session_folder
from harness.sandbox import (
    SandboxInfo,
    prune_sandboxes,
    remove_sandbox,
    remove_snapshot,
    snapshot_sandbox,
)
from harness.session.events import Event, events_of
from harness.session.items import Attached, Configured, Item
from harness.session.sqlite import SqliteStore
from harness.session.store import Branch, SessionStore
from harness.workspace import Workspace


class UnappliedWorkError(HarnessError):
    """Removing the session would lose changes that exist nowhere else."""

    retry_safe = True


class Sessions:
    """Use it with `async with`. It closes the default store; one that you give it stays open."""

    def __init__(self, store: SessionStore | None = None) -> None:
        self.store: SessionStore = store or SqliteStore()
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
        new_id = new_session_id(new_id)
        history = await self.store.read(session_id)
        parent = State.of(history)
        plan = plan_fork(session_id, history, at, time.time())
        settings = _fork_settings(Settings.of(parent.settings), new_folder_name(new_id))
        try:
            if plan.forked.checkpoint is not None and (workspace := _workspace(parent)):
                workdir = (settings.workspace or workspace.spec).workdir
                await asyncio.to_thread(
                    workspace.fork, settings.checkpoints_folder, plan.forked.checkpoint, workdir=workdir
                )
            if plan.latest and parent.sandbox and parent.sandbox.ticket:
                settings = settings.changed(snapshot=await snapshot_sandbox(parent.sandbox.ticket))
            await self.store.create(
                new_id,
                folder=(await self.store.info(session_id)).folder,
                items=[*plan.items, Configured(at=plan.forked.at, settings=settings.stored())],
                summary=plan.summary,
                branch=Branch(session_id, plan.shared),
            )
        except BaseException:
            await _discard(settings, [])
            raise
        return new_id

    async def remove(self, session_id: str, *, force: bool = False) -> None:
        """Delete a session with its sandboxes and checkpoints. Unapplied work needs `force`."""
        async with self.store.write(session_id):
            history = await self.store.read(session_id)
            state = State.of(history)
            if not force and await asyncio.to_thread(_holds_work, state):
                raise UnappliedWorkError(
                    f"Session {session_id} has changes that were not applied. "
                    f"Keep them with `farhand apply {session_id}`, or lose them with --force."
                )
            await _discard(Settings.of(state.settings), _own_sandboxes(history))
        await self.store.remove(session_id)

    async def prune(
        self,
        engine: str = "docker",
        *,
        force: bool = False,
        engine_options: Mapping[str, JsonValue] | None = None,
    ) -> list[SandboxInfo]:
        """Remove stopped sandboxes. Those of sessions that are open or hold unapplied work need `force`."""
        spare = set()
        for info in await self.store.sessions():
            state = await self.state(info.id)
            if state.sandbox and (info.live or (not force and await asyncio.to_thread(_holds_work, state))):
                spare.add(state.sandbox.sandbox_id)
        return await prune_sandboxes(engine, spare=spare, engine_options=engine_options)


def _workspace(state: State) -> Workspace | None:
    return None if state.checkpoint is None else Workspace(Settings.of(state.settings).checkpoints_folder)


def _holds_work(state: State) -> bool:
    workspace = _workspace(state)
    return workspace is not None and (state.unsaved or workspace.has_unapplied())


def _own_sandboxes(history: Sequence[Item]) -> list[str]:
    """Those that the session made itself, and not its parent or its host."""
    own: list[str] = []
    for item in history:
        if item.kind == "forked":
            own.clear()
        elif isinstance(item, Attached) and item.ticket and item.sandbox_id not in own:
            own.append(item.sandbox_id)
    return own


def _fork_settings(parent: Settings, folder_name: str) -> Settings:
    """A fork gets a copy of a mounted workspace, so that the parent's files never change."""
    workspace = parent.workspace
    if workspace is not None:
        if workspace.mode == "mount":
            workspace = dataclasses.replace(workspace, mode="copy")
        workspace = placed(workspace, parent.sandbox.engine, folder_name)
    return parent.changed(workspace=workspace, folder_name=folder_name, snapshot=None)


async def _discard(settings: Settings, sandboxes: Sequence[str]) -> None:
    engine, options = settings.sandbox.engine, settings.sandbox.engine_options
    for sandbox_id in sandboxes:
        await remove_sandbox(sandbox_id, engine, engine_options=options)
    if settings.snapshot is not None:
        await remove_snapshot(settings.snapshot, engine, engine_options=options)
    if (folder := session_folder(settings.folder_name)).exists():
        await asyncio.to_thread(shutil.rmtree, folder)
