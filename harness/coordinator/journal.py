"""Keeps a session's state and its stored history in step."""

import asyncio
import time
from collections.abc import Iterable

from harness.coordinator.interfaces import Clock, Observer
from harness.coordinator.state import State
from harness.session.errors import StoreError
from harness.session.events import events_of
from harness.session.items import Item
from harness.session.store import SessionWriter


class Journal:
    """Folds an item at once, and stores it at the next commit. Nothing may act on it before that."""

    def __init__(
        self, writer: SessionWriter, history: Iterable[Item], observer: Observer, clock: Clock = time.time
    ) -> None:
        self.state = State.of(history)
        self.writer = writer
        self.observer = observer
        self.clock = clock
        self._pending: list[Item] = []
        self._committing = asyncio.Lock()
        self._failure: str | None = None

    @property
    def ahead_of_store(self) -> bool:
        """A write failed or is under way, so the state holds things that a resume would not find."""
        return self._failure is not None

    def record(self, *items: Item) -> None:
        """Apply items to the state, and queue them for the next commit."""
        for item in items:
            self.state.apply(item)
            self._pending.append(item)

    async def commit(self) -> None:
        """Store all that was recorded in one transaction, and then tell the observer."""
        async with self._committing:
            if self._failure is not None:
                raise StoreError(self._failure)
            batch, self._pending = self._pending, []
            if batch:
                # If the append fails, the state is ahead of the store, and only a fresh fold can be trusted.
                self._failure = "A write to this session failed. What it had stored is safe: resume it."
                try:
                    await self.writer.append(batch, self.state.summarise(batch[-1].at))
                except StoreError as error:
                    self._failure = str(error)
                    raise
                self._failure = None
        for item in batch:
            for event in events_of(item):
                self.observer(event)
