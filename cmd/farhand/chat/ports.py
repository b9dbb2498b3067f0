"""Tells a chat's user of the servers that start in its sandbox, and forwards those that they ask for."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from farhand.display import terminal
from farhand.sandboxes.forwarding import PortMapping, show
from harness import HarnessError, Sandbox
from harness.errors import UsageError
from harness.sandbox import ForwardedPort
from harness.sandbox.engine import capabilities_of

_MOST_NOTES = 20
"""A test suite may open ports by the hundred."""
_RETRY_SECONDS = 0.5


class ChatPorts:
    """The ports of whichever sandbox `current` gives. Forwards keep their addresses if it is replaced."""

    def __init__(self, current: Callable[[], Sandbox | None]) -> None:
        self._current = current
        self._box: Sandbox | None = None
        self._forwards: dict[int, ForwardedPort] = {}
        self._announced: set[int] = set()
        self._moving = asyncio.Lock()

    async def watch(self) -> NoReturn:
        """Announce each port the first time that it listens, until cancelled."""
        while True:
            # The session itself reports a sandbox that is lost, and replaces it.
            with suppress(HarnessError, OSError):
                box = await self._follow()
                # Without isolation, the ports are all of this machine's.
                if box and capabilities_of(box.spec.engine).isolates:
                    async for port in box.watch_ports():
                        self._announce(port)
            await asyncio.sleep(_RETRY_SECONDS)

    async def forward(self, argument: str) -> None:
        """Forward each `[LOCAL:]PORT`. With none, forward the only port that listens, or list them."""
        mappings = [PortMapping.parse(word) for word in argument.split()]
        if (box := await self._follow()) is None:
            raise UsageError("The sandbox is still starting.")
        listening = await box.ports()
        if not mappings and len(listening) != 1:
            self._list(listening)
            return
        for mapping in mappings or [PortMapping(listening[0])]:
            earlier = self._forwards.get(mapping.port)
            if earlier is None or mapping.local not in (None, earlier.address[1]):
                self._forwards[mapping.port] = await mapping.open(box)
                if earlier:
                    await earlier.aclose()
            show(self._forwards[mapping.port])
            if mapping.port not in listening:
                terminal.note(f"Nothing listens on port {mapping.port} yet.")

    async def _follow(self) -> Sandbox | None:
        """Return the session's sandbox, with the forwards moved to it if it is new."""
        async with self._moving:
            if (box := self._current()) is not None and box is not self._box:
                self._box = box
                for port, earlier in list(self._forwards.items()):
                    await earlier.aclose()
                    try:
                        self._forwards[port] = await PortMapping(port, earlier.address[1]).open(box)
                    except HarnessError as error:
                        del self._forwards[port]
                        terminal.warn(f"Port {port} is no longer forwarded. {error}")
            return box

    def _announce(self, port: int) -> None:
        if port in self._announced or port in self._forwards or len(self._announced) > _MOST_NOTES:
            return
        self._announced.add(port)
        if len(self._announced) > _MOST_NOTES:
            terminal.note("More ports are listening. /forward lists them.")
        else:
            terminal.note(f"Port {port} is listening in the sandbox. /forward {port} opens it.")

    def _list(self, listening: list[int]) -> None:
        if not listening:
            terminal.note("No port is listening in the sandbox.")
        for port in listening:
            if port in self._forwards:
                show(self._forwards[port])
            else:
                terminal.stdout.print(("bold", f"  /forward {port}"))
