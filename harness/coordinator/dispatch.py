"""Hands each committed operation to its executor, the sandbox or the host, and gathers the updates."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from harness.coordinator.state import RunningCall
from harness.tools.translator import runs_on_host
from sandbox_agent.manager import Detach, OperationManager
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire

_REATTACH_SECONDS = 2.0
_SHOWN_BYTES = 2000


@dataclass(slots=True)
class _Watch:
    call_id: str
    state: OperationState
    updated: asyncio.Event
    detach: Detach = lambda: None


@dataclass
class Dispatcher:
    """Watches a run's operations. It calls `on_end` when one ends, and `on_output` with new output."""

    sandbox: OperationManager
    host: OperationManager
    on_end: Callable[[], None]
    on_output: Callable[[str, str], None]
    _watches: dict[str, _Watch] = field(default_factory=dict)
    _ended: list[_Watch] = field(default_factory=list)
    _holders: dict[str, OperationManager] = field(default_factory=dict)
    """Who holds each result that was taken and is not yet acknowledged."""

    def executor(self, operation: wire.Operation) -> OperationManager:
        """The manager that runs an operation, planned or stored."""
        return self.host if runs_on_host(operation) else self.sandbox

    def submit(self, call: RunningCall) -> None:
        """Start, or attach to, each operation of the call that has no stored result."""
        for operation in call.operations:
            if operation.id not in call.ended:
                watch = _Watch(call.call.id, OperationState(operation), asyncio.Event())
                self._watches[operation.id] = watch
                watch.detach = self.executor(operation).submit(
                    operation, functools.partial(self._update, watch)
                )
        if call.cancelled:
            self.cancel(call)

    async def reattach(self, calls: Iterable[RunningCall], stored: Iterable[str]) -> None:
        """Pick up where another dispatcher left off, given the operations whose results it stored."""
        self.detach()
        for operation_id in stored:
            self.sandbox.acknowledge(operation_id)
        for call in calls:
            self.submit(call)
        # Or the model would be told "still running" of a command that ended long ago.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REATTACH_SECONDS):
                for watch in list(self._watches.values()):
                    await watch.updated.wait()

    def cancel(self, call: RunningCall) -> None:
        """Cancel the call's running operations. Each still gets a result."""
        for operation in call.operations:
            if operation.id in self._watches:
                self.executor(operation).cancel(operation.id)

    def acknowledge(self, operation_id: str) -> None:
        """Tell its executor that a result from `take_ended` is stored."""
        self._holders.pop(operation_id).acknowledge(operation_id)

    def take_ended(self) -> list[tuple[str, wire.Update]]:
        """The call id and the final update of each operation that has ended since this was last asked."""
        ended, self._ended = self._ended, []
        for watch in ended:
            operation = watch.state.operation
            del self._watches[operation.id]
            self._holders[operation.id] = self.executor(operation)
        return [(watch.call_id, watch.state.snapshot()) for watch in ended]

    def states(self, call: RunningCall) -> list[OperationState]:
        """The state of each of the call's operations, ended or not."""
        return [self._state(operation, call.ended.get(operation.id)) for operation in call.operations]

    def detach(self) -> None:
        """Stop watching all operations. They run on."""
        for watch in self._watches.values():
            watch.detach()
        self._watches.clear()
        self._ended.clear()

    def _state(self, operation: wire.Operation, stored: wire.Update | None) -> OperationState:
        if stored is not None:
            return OperationState.of(operation, stored)
        watch = self._watches.get(operation.id)
        return watch.state if watch else OperationState(operation)

    def _update(self, watch: _Watch, update: wire.Update) -> None:
        watch.state.apply(update)
        watch.updated.set()
        if watch.state.result is not None:
            self._ended.append(watch)
            self.on_end()
        elif update.output:
            output = watch.state.stdout
            tail = b"".join(data for _, data in output.pieces(output.size - _SHOWN_BYTES))
            self.on_output(watch.call_id, tail.decode(errors="replace"))
