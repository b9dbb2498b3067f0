"""Runs a chat's agent again and again: a run starts at each message, or at /continue."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn

from farhand.display import terminal
from harness import Agent, HarnessError, Outcome
from sandbox_agent.shared.tasks import race


class Conversation:
    """Starts and stops the runs of one agent, and gives each outcome to `finished`."""

    def __init__(self, agent: Agent, finished: Callable[[Outcome], Awaitable[None]]) -> None:
        self.agent = agent
        self.started = False
        """Whether the sandbox is up."""
        self.has_run = False
        self._finished = finished
        self._run: asyncio.Task[Outcome] | None = None
        self._run_requested = asyncio.Event()
        self.paused = False
        """A message that waits starts no run, until the user asks again."""

    @property
    def running(self) -> bool:
        """Whether a run is under way."""
        return self._run is not None

    @property
    def stopping(self) -> bool:
        """Whether the run has been cancelled, and has not ended yet."""
        return self._run is not None and self._run.cancelling() > 0

    async def run_forever(self) -> NoReturn:
        """Start the sandbox, then run whenever there is work. Cancelling it stops a run cleanly.

        Raises if the first sandbox does not start.
        """
        await self.agent.start()
        self.started = True
        while True:
            await self._wait_for_work()
            await self._run_once()

    async def say(self, text: str, message_id: str) -> None:
        """Send a message. It also ends a pause."""
        await self.agent.send(text, id=message_id)
        if self.paused:
            self.request_run()

    def request_run(self) -> None:
        """Start a run, even with no new message."""
        self._run_requested.set()

    def stop(self, *, pause: bool = False) -> None:
        """Cancel the run. Give `pause` if a message is still unread, or it would start the next at once."""
        self._run_requested.clear()
        self.paused |= pause
        if self._run is not None and not self.stopping:
            self._run.cancel()

    async def _wait_for_work(self) -> None:
        messages = [] if self.paused else [self.agent.wait_for_message()]
        await race(*messages, self._run_requested.wait())
        self._run_requested.clear()
        self.paused = False

    async def _run_once(self) -> None:
        self.has_run = True
        self._run = run = asyncio.create_task(self.agent.run())
        try:
            await asyncio.wait([run])
        except asyncio.CancelledError:
            self.stop()
            await asyncio.gather(run, return_exceptions=True)
            raise
        finally:
            self._run = None
        if run.cancelled():
            terminal.note("Stopped. Say what to do instead, or /continue.")
            return
        try:
            await self._finished(run.result())
        except (HarnessError, OSError) as error:
            # The message may still be unread, and would start the same failing run at once.
            self.paused = True
            terminal.error(str(error))
            terminal.note("/continue tries again.")
