"""Checkpoints the workspace while the model thinks."""

import asyncio
import logging
import time

from harness.agent.custody import is_lost
from harness.agent.left_behind import LeftBehindReporter
from harness.agent.provision import Provision
from harness.agent.settings import Settings
from harness.coordinator.hooks import WorkspaceHooks
from harness.coordinator.journal import Journal
from harness.errors import HarnessError
from harness.sandbox import SandboxError
from harness.session.items import Checkpointed
from harness.workspace import WorkspaceError

logger = logging.getLogger(__name__)

_UNSAVED_LEASE = 24 * 3600.0
_MOST_HOLD_SECONDS = 5.0
_RESTARTED = "[Your work is about to be checked. Start again, or make again, whatever it needs that is gone.]"
_REMINDER = "[If the user needs none of these, give your final answer again.]"


class Checkpoints(WorkspaceHooks):
    """Takes a checkpoint during each request, which is the one time when no call begins.

    A response that comes before the files have been read is held until they have. That makes a
    checkpoint exactly its turn's, which a fork relies on. A real model is slower than the reading.
    """

    def __init__(
        self, settings: Settings, provision: Provision, journal: Journal, reporter: LeftBehindReporter
    ) -> None:
        self._has_check = bool(settings.check)
        self._provision = provision
        self._journal = journal
        self._reporter = reporter
        self._reminded_in_run = 0
        self._saving: asyncio.Task[None] | None = None
        self._read = asyncio.Event()
        self._read.set()
        self._held: list[Checkpointed] = []

    def before_request(self) -> None:
        if self._journal.state.unsaved and self._read.is_set():
            self._read = asyncio.Event()
            turn = self._journal.state.responded_turn
            self._saving = asyncio.create_task(self._save_after(self._saving, turn, self._read))

    async def before_calls(self) -> None:
        if not self._read.is_set():
            await self._hold()
        self._set_lease(_UNSAVED_LEASE)

    async def before_finish(self) -> str:
        state = self._journal.state
        await self.aclose()
        if self._reporter.has_unread and self._reminded_in_run != state.runs:
            self._reminded_in_run = state.runs
            return _REMINDER
        if self._has_check and state.restarted and not state.judged:
            return _RESTARTED
        return ""

    def work_lost(self) -> bool:
        return is_lost(self._journal.state)

    async def finish(self) -> None:
        """Take a run's last checkpoint. Raises if that cannot be done."""
        await self.aclose()
        if self._journal.state.unsaved:
            await self._save(self._journal.state.responded_turn, asyncio.Event(), last=True)
            await self._journal.commit()
        elif self._has_check and not self._journal.state.checking:
            # All that changes from here on is taken for the check's doing.
            await self._save(self._journal.state.responded_turn, asyncio.Event(), last=False)

    async def save_background_work(self) -> None:
        """Take one more checkpoint before a session's own sandbox stops, for what its jobs have written."""
        box, state = self._provision.box, self._journal.state
        is_idle = not (state.unsaved or state.checking or self._journal.ahead_of_store)
        if box and not box.operations.failure and self._provision.owns_box and state.call_ids and is_idle:
            before = state.checkpoint
            try:
                await self._save(state.responded_turn, asyncio.Event(), last=False)
            except HarnessError as error:
                self._reporter.failed(error)
            if state.checkpoint != before:
                self._reporter.changed_after_run()

    async def aclose(self) -> None:
        """Wait for the checkpoints under way."""
        if self._saving is not None:
            await self._saving

    async def _hold(self) -> None:
        try:
            await asyncio.wait_for(self._read.wait(), _MOST_HOLD_SECONDS)
        except TimeoutError:
            logger.info("A slow checkpoint will count as a later turn's")

    async def _save_after(self, earlier: asyncio.Task[None] | None, turn: int, read: asyncio.Event) -> None:
        try:
            if earlier is not None:
                await earlier
            await self._save(turn, read, last=False)
        except SandboxError as error:  # The coordinator meets it too, and reports it.
            logger.info("A checkpoint failed, and the next turn tries again: %s", error)
        except HarnessError as error:
            self._reporter.failed(error)
        finally:
            read.set()

    async def _save(self, turn: int, read: asyncio.Event, *, last: bool) -> None:
        box, workspace, state = self._provision.box, self._provision.workspace, self._journal.state
        if box is None or workspace is None:
            return
        idle = not state.running

        def on_read() -> None:
            nonlocal turn, idle
            if state.called_turn > turn:
                turn, idle = state.responded_turn, False
            read.set()

        def holds_everything() -> bool:
            return idle and state.called_turn <= turn

        checkpoint = await workspace.checkpoint(box, read=on_read)
        await self._reporter.review(workspace, checkpoint)
        if last and self._reporter.lacks_room:
            raise WorkspaceError("The host's disk is full. Make room, and resume the session to save them.")
        if last or checkpoint != state.checkpoint:
            self._held.append(Checkpointed(at=time.time(), checkpoint=checkpoint, turn=turn))
            # One that is stored after its run's end counts as the last. So a stale one waits for the last.
            if last or state.summary.status == "running" or holds_everything():
                self._journal.record(*self._held)
                self._held.clear()
                await self._journal.commit()
        if holds_everything() and (last or state.awaiting_response):
            self._set_lease(box.spec.lease)

    def _set_lease(self, seconds: float) -> None:
        if self._provision.owns_box and self._provision.box is not None:
            self._provision.box.set_lease(seconds)
