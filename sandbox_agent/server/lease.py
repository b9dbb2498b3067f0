"""The lease, which stops a sandbox once it has had no host and no running operation for a while.

A host that exits or is killed hangs up at once, and the lease then runs. A host that is suspended, or has
lost its network, misses its heartbeats before its connection ends. It is waited for much longer.
A lifetime stops the sandbox whatever holds the lease.
"""

import asyncio
import math
from collections.abc import Callable

from sandbox_agent.jobs.job import LocalJob
from sandbox_agent.shared.failure import failure
from sandbox_agent.wire import sandbox_pb2 as wire

SILENT_HOST_SECONDS = 24 * 3600.0
"""How long a host that fell silent is waited for, before the lease begins."""
RETURN_SECONDS = 60.0
"""How long a host that hung up may take to connect again, before what it owns is closed."""
_MISSED_HEARTBEATS = 2.5
_LATE_SECONDS = 3.0
_THAW_SECONDS = 10.0
"""How long a sandbox lives on if its lease ended while it was paused, so that whoever woke it can attach."""


class Lease:
    """Sets `expired` once nothing has held it for `seconds`. Hosts and running operations hold it."""

    def __init__(self, seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self._seconds = seconds
        self._holds = 0
        self._timer: asyncio.TimerHandle | None = None
        self._report: Callable[[bool], None] | None = None
        self.expired = asyncio.Event()
        self._restart()

    def hold(self) -> None:
        """Keep the lease from running until a matching `release`."""
        self._holds += 1
        self._restart()

    def release(self) -> None:
        """Give up one hold. After the last, the lease starts from its full length."""
        self._holds -= 1
        self._restart()

    def set(self, seconds: float) -> None:
        """Change the lease's length, and start it again if nothing holds it."""
        self._seconds = seconds
        self._restart()

    def delegate(self, report: Callable[[bool], None]) -> None:
        """Never expire from now on, and instead call `report` with whether anything holds the lease."""
        self._report = report
        self._restart()

    def _restart(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._report:
            self._report(self._holds > 0)
            return
        self._timer = None if self._holds else self._loop.call_later(self._seconds, self._expire)

    def _expire(self) -> None:
        if self._timer and self._loop.time() - self._timer.when() > _LATE_SECONDS:
            self._timer = self._loop.call_later(_THAW_SECONDS, self._expire)
        else:
            self.expired.set()


class Lifetime:
    """Calls `expire` after `seconds`, or with None never. The Lifetime operation reads and changes that."""

    def __init__(self, seconds: float | None, expire: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._expire = expire
        self._timer = None if seconds is None else self._loop.call_later(seconds, expire)

    async def run(self, job: LocalJob) -> wire.Result:
        """Set the time that is left, if the operation gives one, and return it."""
        request = job.operation.lifetime
        if request.HasField("seconds"):
            if not 0 < request.seconds < math.inf:
                return failure(wire.FAILURE_KIND_INVALID, "A lifetime is a number of seconds above zero.")
            if self._timer:
                self._timer.cancel()
            self._timer = self._loop.call_later(request.seconds, self._expire)
        left = max(self._timer.when() - self._loop.time(), 0) if self._timer else None
        return wire.Result(lifetime=wire.Lifetime(seconds=left))


class HostConnection:
    """One control stream of a host, and when the host last sent anything on it."""

    def __init__(self, hello: wire.Hello) -> None:
        self._clock = asyncio.get_running_loop().time
        self._longest_silence = hello.heartbeat_seconds * _MISSED_HEARTBEATS
        self._heard_at = self._clock()
        self.host_id = hello.host_id

    def heard(self) -> None:
        """Record that a request has arrived."""
        self._heard_at = self._clock()

    @property
    def is_silent(self) -> bool:
        """Whether the host promised heartbeats, and has stopped sending them."""
        return 0 < self._longest_silence < self._clock() - self._heard_at


class HostTracker:
    """Holds a lease for each host that is connected, or that fell silent and may come back.

    It calls `on_gone` with the id of each host that has left and not come back.
    """

    def __init__(self, lease: Lease, on_gone: Callable[[str], None] = lambda host_id: None) -> None:
        self._lease = lease
        self._on_gone = on_gone
        self._latest: dict[str, HostConnection] = {}
        self._awaited: dict[str, tuple[asyncio.TimerHandle, bool]] = {}
        """Until when each absent host is waited for, and whether it holds the lease meanwhile."""

    def arrive(self, hello: wire.Hello) -> HostConnection:
        """Hold the lease until `leave` is called with the result."""
        self._lease.hold()
        self._stop_waiting(hello.host_id)
        connection = self._latest[hello.host_id] = HostConnection(hello)
        return connection

    def leave(self, connection: HostConnection) -> None:
        """Release a closed connection's hold. If its host fell silent, first wait for it to come back."""
        host_id, keeps_hold = connection.host_id, False
        # A dead connection may be noticed only after its host has made another.
        if self._latest.get(host_id) is connection:
            del self._latest[host_id]
            keeps_hold = connection.is_silent
            seconds = SILENT_HOST_SECONDS if keeps_hold else RETURN_SECONDS
            timer = asyncio.get_running_loop().call_later(seconds, self._give_up, host_id)
            self._awaited[host_id] = timer, keeps_hold
        if not keeps_hold:
            self._lease.release()

    def _give_up(self, host_id: str) -> None:
        self._stop_waiting(host_id)
        self._on_gone(host_id)

    def _stop_waiting(self, host_id: str) -> None:
        if host_id in self._awaited:
            timer, has_hold = self._awaited.pop(host_id)
            timer.cancel()
            if has_hold:
                self._lease.release()
