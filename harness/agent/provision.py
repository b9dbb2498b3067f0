"""Gives a session a sandbox with its files in it: the one it had if that is left, or else a new one."""

import asyncio
import logging
import shutil
import time
from typing import Literal

from harness.agent.broadcast import Broadcast
from harness.agent.settings import Settings
from harness.coordinator.journal import Journal
from harness.images import ImageError
from harness.sandbox import Hooks, Sandbox, SandboxLostError, SandboxSpec
from harness.sandbox.lifetime import to_completion
from harness.session.items import Attached, Checkpointed
from harness.skills import install_skills
from harness.workspace import Survey, Workspace, survey
from harness.workspace.setup import prepare

logger = logging.getLogger(__name__)

SESSION_LABEL = "farhand.session"

_Found = Literal["as it was", "restarted", "replaced", "forked"]
_TOLD: dict[_Found, str] = {
    "as it was": "",
    "restarted": "[The sandbox was restarted. Its files are kept, but its processes have ended.]",
    "replaced": (
        "[The sandbox was lost, and this is a new one. The workspace is as it was last saved, so the last"
        " commands' changes may be missing. All processes, ignored files and files outside it are gone.]"
    ),
    "forked": "[This session is a fork, in a sandbox of its own. No earlier process is running here.]",
}


class Provision:
    def __init__(
        self,
        session_id: str,
        settings: Settings,
        journal: Journal,
        events: Broadcast,
        hooks: Hooks,
        lent: Sandbox | None,
    ) -> None:
        self._session_id = session_id
        self._settings = settings
        self._journal = journal
        self._events = events
        self._hooks = hooks
        self._lent = lent
        self.box: Sandbox | None = None
        self.workspace: Workspace | None = None

    @property
    def owns_box(self) -> bool:
        return self._lent is None

    async def ensure(self) -> tuple[Sandbox, str]:
        """A working sandbox, and what the model must be told of it."""
        before = self._journal.state.sandbox
        box = self.box = await self._find(before)
        if before is not None and box is not None and box.id == before.sandbox_id:
            found: _Found = "as it was" if box.operations.boot_id == before.boot_id else "restarted"
            self._open_workspace()
        else:
            found = "replaced" if before else "forked" if self._journal.state.turn else "as it was"
            box = self.box = await self._furnish(box)
        if before is None or found != "as it was":
            for warning in await install_skills(box, self._settings.skills):
                self._events.notice(warning, "warning")
            ticket = box.ticket if self.owns_box else None
            boot_id = box.operations.boot_id
            self._journal.record(Attached(at=time.time(), sandbox_id=box.id, boot_id=boot_id, ticket=ticket))
        return box, _TOLD[found]

    async def release(self) -> None:
        box, self.box = self.box, None
        if box is None or not self.owns_box:
            return
        state = self._journal.state
        if state.running:
            await box.detach()
        elif self._settings.keep and state.call_ids:
            await box.stop()
        else:
            await box.destroy()

    async def _find(self, before: Attached | None) -> Sandbox | None:
        if self._lent is not None:
            if failure := self._lent.operations.failure:
                raise SandboxLostError(f"The sandbox that this agent was given cannot be used. {failure}")
            return self._lent
        if self.box is not None:
            if self.box.operations.failure is None:
                return self.box
            await self.box.detach()
        if before is None or before.ticket is None:
            return None
        try:
            return await Sandbox.attach(before.ticket, restart=True, hooks=self._hooks)
        except SandboxLostError as error:
            logger.info("Session %s needs a new sandbox: %s", self._session_id, error)
            return None

    async def _furnish(self, box: Sandbox | None) -> Sandbox:
        """Fill the lent sandbox, or a new one. The workspace is stored while that starts."""
        settings, made = self._settings, None
        found = await self._survey()
        storing = asyncio.create_task(asyncio.to_thread(self._open_workspace, found))
        try:
            setup = settings.setup
            if box is None:
                made, setup = await self._create()
                box = made
            await asyncio.shield(storing)
            await self._fill(box, setup)
        except BaseException:
            ending = [storing, made.destroy()] if made else [storing]
            await to_completion(asyncio.gather(*ending, return_exceptions=True))
            raise
        return box

    async def _survey(self) -> Survey | None:
        """Look through the project, unless it is stored already."""
        if self._settings.workspace is None or self._journal.state.checkpoint is not None:
            return None
        found = await asyncio.to_thread(survey, self._settings.workspace)
        for sentence in found.notices:
            self._events.notice(sentence)
        return found

    def _open_workspace(self, found: Survey | None = None) -> None:
        folder = self._settings.checkpoints_folder
        if found is not None:
            shutil.rmtree(folder, ignore_errors=True)  # What a start that was cut short left.
            self.workspace = Workspace.create(folder, found)
        elif self.workspace is None and self._settings.workspace is not None:
            self.workspace = Workspace(folder)

    async def _create(self) -> tuple[Sandbox, str | None]:
        """A new sandbox, and the setup command if that has yet to run in it."""
        settings = self._settings
        spec, setup = settings.sandbox_with_variables(), settings.setup
        if settings.workspace is not None:
            spec, setup = await prepare(spec, settings.workspace, setup, hooks=self._hooks)
        spec = SandboxSpec.of(spec, keep=True, labels={**spec.labels, SESSION_LABEL: self._session_id})
        if settings.snapshot is not None:
            try:
                snapshot = spec.model_copy(update={"image": settings.snapshot})
                return await Sandbox.create(snapshot, hooks=self._hooks), setup
            except ImageError:
                self._events.notice("The fork's snapshot is gone, so it starts from its image.", "warning")
        return await Sandbox.create(spec, hooks=self._hooks), setup

    async def _fill(self, box: Sandbox, setup: str | None) -> None:
        checkpoint = self._journal.state.checkpoint
        if self.workspace is None:
            return
        if checkpoint is None:
            baseline = await self.workspace.copy_in(box, setup=setup)
            self._journal.record(Checkpointed(at=time.time(), checkpoint=baseline, turn=0))
        else:
            await self.workspace.restore(box, checkpoint, setup=setup)
