"""A session store that lasts as long as its process."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace

from harness.session import errors
from harness.session.inputs import Input
from harness.session.items import Item
from harness.session.store import Branch, SessionWriter
from harness.session.summary import SessionInfo, Summary


@dataclass(slots=True)
class _Session:
    info: SessionInfo
    history: list[Item]
    mailbox: dict[str, Input] = field(default_factory=dict)
    writer: "_Writer | None" = None


class _Writer:
    def __init__(self, session: _Session) -> None:
        self._session = session
        self._woken = asyncio.Event()

    async def append(self, items: Sequence[Item], summary: Summary) -> None:
        session = self._held()
        session.history.extend(items)
        session.info = replace(session.info, summary=summary)

    async def mail(self, start: int, *, wait: bool = False) -> Sequence[Input]:
        while len(self._held().mailbox) <= start and wait:
            await self._woken.wait()
        return list(self._session.mailbox.values())[start:]

    def wake(self) -> None:
        self._woken.set()
        self._woken = asyncio.Event()

    def _held(self) -> _Session:
        if self._session.writer is not self:
            raise errors.writer_closed(self._session.info.id)
        return self._session


class MemoryStore:
    """A `SessionStore` for tests, and for hosts that want nothing on disk. Use it from one loop at a time."""

    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = {}

    async def create(
        self,
        session_id: str,
        *,
        folder: str,
        items: Sequence[Item],
        summary: Summary,
        branch: Branch | None = None,
    ) -> None:
        if session_id in self._sessions:
            raise errors.exists(session_id)
        shared: list[Item] = []
        if branch:
            history = self._find(branch.parent).history
            if not 0 <= branch.length <= len(history):
                raise errors.bad_branch(branch.parent, branch.length, len(history))
            shared = history[: branch.length]
        info = SessionInfo(session_id, folder, branch.parent if branch else None, time.time(), False, summary)
        self._sessions[session_id] = _Session(info, [*shared, *items])

    @asynccontextmanager
    async def write(self, session_id: str) -> AsyncIterator[SessionWriter]:
        session = self._idle(session_id)
        session.writer = writer = _Writer(session)
        try:
            yield writer
        finally:
            session.writer = None
            writer.wake()

    async def read(self, session_id: str) -> Sequence[Item]:
        return tuple(self._find(session_id).history)

    async def post(self, session_id: str, arrival: Input) -> None:
        session = self._find(session_id)
        session.mailbox.setdefault(arrival.id, arrival)
        if session.writer:
            session.writer.wake()

    async def info(self, session_id: str) -> SessionInfo:
        session = self._find(session_id)
        return replace(session.info, live=session.writer is not None)

    async def sessions(self) -> Sequence[SessionInfo]:
        infos = [await self.info(session_id) for session_id in reversed(self._sessions)]
        return sorted(infos, key=lambda info: -info.summary.updated)

    async def remove(self, session_id: str) -> None:
        self._idle(session_id)
        del self._sessions[session_id]

    async def aclose(self) -> None:
        """There is nothing to release."""

    def _find(self, session_id: str) -> _Session:
        if session_id not in self._sessions:
            raise errors.not_found(session_id)
        return self._sessions[session_id]

    def _idle(self, session_id: str) -> _Session:
        session = self._find(session_id)
        if session.writer:
            raise errors.busy(session_id)
        return session
