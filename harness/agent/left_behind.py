"""Tells the model, and the user, of files that the diff will not have."""

import asyncio
from collections.abc import Sequence

from harness.agent.broadcast import Broadcast
from harness.coordinator.intake import Intake
from harness.coordinator.state import State
from harness.llm.types import Text
from harness.session.inputs import Note
from harness.text import list_names, valid_unicode
from harness.workspace import LeftBehind, Workspace

_NOTE_ID = "left-behind:"
"""With a checkpoint's id after it, so that a resumed session knows what its model has been told."""
_OPENING = "[The user will not get "
_IGNORED = ("ignored", "secret", "over budget")
_UNSTORED = {
    "too large": "they are over the limits of a workspace",
    "no room": "the host's disk is full",
    "unreadable": "they cannot be read",
    "unsupported": "git cannot store their names",
    "repository": "their git data is damaged or too large",
}


class LeftBehindReporter:
    """Mentions each file once. The model reads that with its next turn's results."""

    def __init__(self, state: State, intake: Intake, events: Broadcast) -> None:
        self._state = state
        self._intake = intake
        self._events = events
        self._told: set[LeftBehind] | None = None
        self._failure = ""
        self._reviewed = ""
        self.lacks_room = False
        """Whether the last checkpoint left out work because the host's disk is full."""

    @property
    def has_unread(self) -> bool:
        """Whether the model has yet to read of files that it may have meant to deliver."""
        return any(isinstance(part, Text) and part.text.startswith(_OPENING) for part in self._state.news)

    async def review(self, workspace: Workspace, checkpoint: str) -> None:
        """Reports what a checkpoint leaves behind that no earlier one did."""
        self._failure = ""
        if checkpoint == self._reviewed:
            return
        new = await asyncio.to_thread(self._take_new, workspace, checkpoint)
        self._reviewed = checkpoint
        notes = []
        if ignored := _names(new, _IGNORED):
            notes.append(
                f"{_OPENING}these new files, since git ignores them: {ignored}. "
                "If one is part of your work, `git add -f` it or change the ignore rules.]"
            )
        for reason, why in _UNSTORED.items():
            if names := _names(new, [reason]):
                notes.append(f"{_OPENING}these files, since {why}: {names}.]")
                self._events.notice(f"These files are not saved, since {why}: {names}.", "warning")
        if empty := _names(new, ["empty folder"]):
            notes.append(f"[An empty folder reaches the user only with a file in it: {empty}.]")
        if notes:
            self._intake.offer(Note(id=_NOTE_ID + checkpoint, text="\n".join(notes)))

    def failed(self, error: Exception) -> None:
        """Reports that a checkpoint failed, unless the last one failed in the same way."""
        if str(error) != self._failure:
            self._failure = str(error)
            text = valid_unicode(f"The workspace could not be saved, and each turn will try again. {error}")
            self._events.notice(text, "warning")
            self._intake.offer(Note(text=f"[{text}]"))

    def changed_after_run(self) -> None:
        self._events.notice("A background job changed files after the run ended. They are saved.", "warning")

    def _take_new(self, workspace: Workspace, checkpoint: str) -> list[LeftBehind]:
        if self._told is None:
            noted = [
                each.removeprefix(_NOTE_ID)
                for each in list(self._state.input_ids)
                if each.startswith(_NOTE_ID)
            ]
            self._told = {each for earlier in noted for each in workspace.left_behind(earlier)}
        told, left = self._told, workspace.left_behind(checkpoint)
        self.lacks_room = any(each.reason == "no room" for each in left)
        folders = {
            why: tuple(p for p, r in told if r == why and p.endswith("/")) for why in {r for _, r in told}
        }
        new = [
            each
            for each in left
            if each not in told and not each.path.startswith(folders.get(each.reason, ()))
        ]
        told.update(new)
        return new


def undelivered(left_behind: Sequence[LeftBehind]) -> str:
    """A sentence on the files that the work may need and the patch lacks. Empty if there are none."""
    names = _names(left_behind, [*_IGNORED, *_UNSTORED], most=8)
    return names and f"The sandbox had files that are not in the patch: {names}."


def _names(left_behind: Sequence[LeftBehind], reasons: Sequence[str], most: int = 30) -> str:
    return list_names([each.path for each in left_behind if each.reason in reasons], most)
