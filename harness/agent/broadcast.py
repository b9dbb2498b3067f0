"""Gives a session's events to all who watch it."""

import asyncio
import logging
import time
import weakref
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Literal

from harness.coordinator.journal import Observer
from harness.session.events import Event, Notice
from harness.text import valid_unicode

logger = logging.getLogger(__name__)


class Broadcast:
    def __init__(self, observer: Observer | None) -> None:
        self._observers = [] if observer is None else [observer]
        self._queues: weakref.WeakSet[asyncio.Queue[Event | None]] = weakref.WeakSet()

    def __call__(self, event: Event) -> None:
        for queue in self._queues:
            queue.put_nowait(event)
        for observer in self._observers:
            try:
                observer(event)
            except Exception:
                logger.exception("An event handler raised; the session goes on")

    def notice(self, text: object, level: Literal["info", "warning"] = "info") -> None:
        self(Notice(at=time.time(), level=level, text=valid_unicode(str(text))))

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)

    def subscribe(self) -> AsyncIterator[Event]:
        """The events from now until the next `end`."""
        queue: asyncio.Queue[Event | None] = asyncio.Queue()
        self._queues.add(queue)

        async def events() -> AsyncIterator[Event]:
            while (event := await queue.get()) is not None:
                yield event

        return events()

    def end(self) -> None:
        for queue in self._queues:
            queue.put_nowait(None)
        self._queues.clear()
