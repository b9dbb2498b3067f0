"""Records who is in a session's sandbox besides the model, in files that every process can read.

A *visit* is one block of `Sessions.sandbox`. It has an empty file in the session's directory, which the
visitor keeps locked, so that the kernel ends the visit of a process that is killed. The file's name holds the
visit's stage, which only the session's writer advances:

    waiting ──admitted──► inside ──left, and saved──► (deleted)
                            └──left, and not saved──► unsaved ──saved──► (deleted)

So the sandbox may hold a person's unsaved work for just as long as a file past "waiting" says so.
"""

import asyncio
import os
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from harness.locks import Wait, try_lock, unlock_and_close

Stage = Literal["waiting", "inside", "unsaved"]
_STAGES: dict[str, Stage] = {"waiting": "waiting", "inside": "inside", "unsaved": "unsaved"}
_READER = "-reads"

POLL_SECONDS = 0.03
"""How often a visitor and the session's writer look for each other's next step."""


@dataclass(frozen=True, slots=True)
class Visit:
    """One visit, as it was when it was read."""

    id: str
    """An earlier visit's sorts first."""
    stage: Stage
    is_present: bool
    """The visitor has neither left nor been killed."""

    @property
    def read_only(self) -> bool:
        """Whether the visitor means to change nothing."""
        return self.id.endswith(_READER)

    @property
    def has_work(self) -> bool:
        """Whether the sandbox may hold changes of this visitor's that no checkpoint does."""
        return self.stage != "waiting" and not self.read_only


class Visits:
    """The visits to one session's sandbox."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self) -> list[Visit]:
        """The visits, oldest first. Only the session's writer is sure to see all of them."""
        try:
            names = sorted(os.listdir(self._folder))
        except (FileNotFoundError, NotADirectoryError):
            return []
        found = []
        for name in names:
            visit_id, _, stage = name.partition(".")
            with suppress(FileNotFoundError, KeyError):
                found.append(Visit(visit_id, _STAGES[stage], _is_locked(self._folder / name)))
        return found

    def have_work(self) -> bool:
        """Whether the sandbox may hold a visitor's changes that no checkpoint does."""
        return any(visit.has_work for visit in self.read())

    def is_at(self, visit_id: str, stage: Stage) -> bool:
        """Whether a visit is at this stage."""
        return self._path(visit_id, stage).exists()

    @contextmanager
    def begin(self, *, read_only: bool, stage: Stage = "waiting") -> Iterator[str]:
        """Be present for the length of a block, and give the visit's id."""
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        visit_id = f"{time.time_ns():x}-{secrets.token_hex(4)}{_READER if read_only else ''}"
        # It gets a stage only once it is locked, or it would pass for the visit of someone who has left.
        descriptor = os.open(self._folder / visit_id, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            try_lock(descriptor)
            os.rename(self._folder / visit_id, self._path(visit_id, stage))
            yield visit_id
        finally:
            self._path(visit_id, "waiting").unlink(missing_ok=True)
            unlock_and_close(descriptor)

    def advance(self, visit: Visit, stage: Stage) -> None:
        """Move a visit to another stage, unless its visitor has withdrawn it."""
        with suppress(FileNotFoundError):
            os.rename(self._path(visit.id, visit.stage), self._path(visit.id, stage))

    def forget(self, visit_id: str, stage: Stage) -> None:
        """Delete the record of a visit that is at this stage."""
        self._path(visit_id, stage).unlink(missing_ok=True)

    @asynccontextmanager
    async def turn_to_write(self) -> AsyncIterator[None]:
        """Wait until no visitor is the session's writer, and keep them from that for the length of a block.

        A visitor is the writer only briefly, so others wait for it here and do not find the session busy.
        """
        try:
            descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError):
            descriptor = None
        try:
            waiting = Wait("the session's sandbox", self._folder)
            while descriptor is not None and not try_lock(descriptor):
                await asyncio.sleep(waiting.next_pause())
            yield
        finally:
            if descriptor is not None:
                unlock_and_close(descriptor)

    def _path(self, visit_id: str, stage: Stage) -> Path:
        return self._folder / f"{visit_id}.{stage}"


def _is_locked(path: Path) -> bool:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return not try_lock(descriptor, shared=True)
    finally:
        unlock_and_close(descriptor)
