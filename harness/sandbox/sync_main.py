"""The handle on a sandbox's main process, for code with no event loop."""

from typing import TYPE_CHECKING

from harness.sandbox.main_process import MainProcess, MainStatus

if TYPE_CHECKING:
    from harness.sandbox.sync import _LoopHandle


class SyncMainProcess:
    """`MainProcess` with methods that block. Each returns and raises what its namesake there does."""

    def __init__(self, handle: "_LoopHandle", main: MainProcess) -> None:
        self._handle = handle
        self._main = main

    def start(self) -> None:
        """Start it, if it was held back."""
        self._handle.call(self._main.start)

    def status(self) -> MainStatus:
        """Return its state now."""
        return self._handle.call(self._main.status)

    def ready(self) -> MainStatus:
        """Wait until it is healthy, has settled down, or has exited with status 0."""
        return self._handle.call(self._main.ready)

    def wait(self) -> MainStatus:
        """Wait until it has ended for good."""
        return self._handle.call(self._main.wait)

    def check(self) -> None:
        """Raise MainProcessError if it has failed for good."""
        self._handle.call(self._main.check)

    def stop(self) -> MainStatus:
        """Ask it to end, and kill it if it does not."""
        return self._handle.call(self._main.stop)
