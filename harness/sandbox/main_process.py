"""`MainProcess`: starts, awaits and stops a sandbox's entrypoint, and reports its health and output."""

from dataclasses import dataclass
from typing import Literal

from harness.sandbox.commands import Completed
from harness.sandbox.errors import MainProcessError
from harness.sandbox.transfer.operations import OperationRunner
from harness.text import clean, harmless
from sandbox_agent.shared.output import OutputBuffer
from sandbox_agent.wire import sandbox_pb2 as wire

Health = Literal["none", "starting", "healthy", "unhealthy"]

_HEALTH: dict[int, Health] = {
    wire.HEALTH_STARTING: "starting",
    wire.HEALTH_HEALTHY: "healthy",
    wire.HEALTH_UNHEALTHY: "unhealthy",
}
_LOG_BYTES = 64 << 10
_QUOTED_CHARACTERS = 4000


@dataclass(frozen=True, slots=True)
class MainStatus:
    """The state of a sandbox's main process. Its text comes from the sandbox, and is untrusted."""

    running: bool
    """It has started and has not ended. Also True if there is nothing to run."""
    exit_code: int | None = None
    """As in `Completed`. None until it has ended, and again once it has been restarted."""
    health: Health = "none"
    log: str = ""
    """The last 64 KiB of its stdout and stderr."""
    health_log: str = ""
    """What the last health check printed."""
    restarts: int = 0


class MainProcess:
    """A sandbox's entrypoint and command, with its health check. Get it from `Sandbox.main`.

    The sandbox outlives it. In a sandbox that has none, every method returns at once.
    """

    def __init__(self, box: OperationRunner, environment: wire.Environment) -> None:
        self._box = box
        self._start = environment.main_start

    async def start(self) -> None:
        """Start it, if `autostart=False` has held it back. It starts once, however often this is called."""
        await self._use(wire.UseMain(start=True))

    async def status(self) -> MainStatus:
        """Return its state now."""
        return _status(await self._use(wire.UseMain(log_bytes=_LOG_BYTES)))

    async def ready(self) -> MainStatus:
        """Start it if need be, and wait until it is healthy, or has exited with status 0.

        With no health check, wait until it has settled down, which takes at most two seconds.

        Raises:
            MainProcessError: It failed, or is unhealthy. The message has the end of its output.
        """
        asked = wire.UseMain(start=True, until=wire.MAIN_WAIT_READY, log_bytes=_LOG_BYTES)
        status = _status(await self._use(asked))
        if status.exit_code or status.health == "unhealthy":
            raise _failure(status)
        return status

    async def wait(self) -> MainStatus:
        """Start it if need be, and wait until it has ended for good. A failure is a result, not an error."""
        asked = wire.UseMain(start=True, until=wire.MAIN_WAIT_END, log_bytes=_LOG_BYTES)
        return _status(await self._use(asked))

    async def check(self) -> None:
        """Raise MainProcessError if it has failed for good, which would have ended a Docker container.

        Death by a signal does not count, since no command could have killed PID 1 there.
        """
        state = await self._use(wire.UseMain())
        if state.ended and 0 < (_status(state).exit_code or 0) < 128:
            raise _failure(await self.status())

    async def stop(self) -> MainStatus:
        """Send it its stop signal, kill what is left after `stop_timeout`, and do not restart it."""
        return _status(await self._use(wire.UseMain(stop=True, log_bytes=_LOG_BYTES)))

    async def _use(self, asked: wire.UseMain) -> wire.MainState:
        if self._start == wire.MAIN_START_UNSPECIFIED:
            return wire.MainState(running=True)
        return (await self._box.perform(wire.Operation(use_main=asked))).main


async def autostart(main: MainProcess) -> None:
    """Start the main process and wait until it is ready, unless it is held back or was started earlier."""
    if main._start == wire.MAIN_START_AUTOMATIC and (await main._use(wire.UseMain(start=True))).started_now:
        await main.ready()


def _status(state: wire.MainState) -> MainStatus:
    exit_code, log = None, state.log[-_LOG_BYTES:].decode(errors="replace")
    if state.HasField("end"):
        end = Completed.of(state.end, OutputBuffer(0, 0), OutputBuffer(0, 0))
        exit_code, log = end.exit_code, log + end.spawn_error
    health_log = state.health_log[-_LOG_BYTES:].decode(errors="replace")
    health = _HEALTH.get(state.health, "none")
    return MainStatus(state.running, exit_code, health, log, health_log, state.restarts)


def _failure(status: MainStatus) -> MainProcessError:
    if status.exit_code:
        what = f"The sandbox's entrypoint failed with status {status.exit_code}."
    else:
        what = f"The sandbox is unhealthy.{_quote('Its health check', status.health_log)}"
    return MainProcessError(what + _quote("The entrypoint", status.log))


def _quote(who: str, output: str) -> str:
    text = harmless(clean(output)).strip()[-_QUOTED_CHARACTERS:]
    return f"\n{who} printed:\n{text}" if text else ""
