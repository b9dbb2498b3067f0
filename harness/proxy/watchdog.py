"""Notices that the agent has stopped answering, as when its sandbox is paused.

It counts its own ticks instead of reading a clock, so time for which the host was suspended is no silence.
"""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Literal, NoReturn, Protocol

logger = logging.getLogger(__name__)

PauseCause = Literal["paused", "snapshot"]
Paused = Callable[[], Awaitable[PauseCause | None]]
"""Asks the engine whether the sandbox is paused. A pause for a snapshot ends by itself."""

TICK_SECONDS = 1.0
_PAUSE_TICKS = 20
"""For how long a paused sandbox is waited for."""
_QUIET_TICKS = 2
_ASK_TICKS = 5


@dataclass(frozen=True, slots=True)
class Silence:
    """A time for which the agent has left a ping unanswered."""

    seconds: float
    is_paused: bool
    is_too_long: bool
    """Whoever waits for the agent should give up."""

    def describe(self) -> str:
        """What happened, and what to do about it."""
        if self.is_paused:
            return (
                f"It is paused, and did not answer for {self.seconds:g} seconds. "
                "Unpause it, resume its session, or attach with restart=True."
            )
        return (
            f"It is not answering: its agent did not answer for {self.seconds:g} seconds. "
            "Check that the sandbox and its engine are running, or restart the sandbox, and try again."
        )


class WatchedConnection(Protocol):
    """The connection that a watchdog looks after."""

    @property
    def is_waiting(self) -> bool:
        """Whether anything is expected from the agent."""

    def keep_alive(self) -> None:
        """Send a heartbeat if one is due."""

    def ping(self) -> None:
        """Send something that the agent must answer."""

    async def redial(self) -> None:
        """Drop the connection, so that a new one is made."""


class Watchdog:
    """Pings a quiet agent, and reports each second that it leaves the ping unanswered.

    `timeout` is the seconds for which a sandbox that is silent, but not paused, is waited for.
    """

    def __init__(self, watched: WatchedConnection, paused: Paused | None, timeout: float) -> None:
        self._watched = watched
        self._paused = paused
        self._timeout = timeout
        self.has_heard = False
        """Set it for each message from the agent."""
        self.listeners: set[Callable[[Silence], None]] = set()
        """Each is called at every tick of a silence."""

    async def run(self) -> NoReturn:
        """Watch until cancelled."""
        while True:
            self.has_heard = False
            await self._wait(_QUIET_TICKS)
            if not self.has_heard and self._watched.is_waiting:
                self._watched.ping()
                await self._count_silence()

    async def _count_silence(self) -> None:
        """Return once the agent has been heard."""
        cause: PauseCause | None = None
        ticks = 0
        for step in itertools.count(1):
            await self._wait(1)
            if not self.has_heard and step % _ASK_TICKS == 0:
                cause = await self._ask_engine()
            if self.has_heard:
                return
            ticks = 0 if cause == "snapshot" else ticks + 1
            if ticks == self._timeout // 2 and not cause:
                # A tunnel can die without closing.
                await self._watched.redial()
            silence = Silence(ticks, bool(cause), ticks >= (_PAUSE_TICKS if cause else self._timeout))
            for listener in list(self.listeners):
                try:
                    listener(silence)
                except Exception:
                    # One listener's fault must not end the connection for all callers.
                    logger.exception("A listener for a sandbox's silence raised")

    async def _wait(self, ticks: int) -> None:
        await asyncio.sleep(ticks * TICK_SECONDS)
        self._watched.keep_alive()

    async def _ask_engine(self) -> PauseCause | None:
        try:
            async with asyncio.timeout(_ASK_TICKS):
                return await self._paused() if self._paused else None
        except Exception:
            logger.debug("The engine cannot say whether a sandbox is paused", exc_info=True)
            return None
