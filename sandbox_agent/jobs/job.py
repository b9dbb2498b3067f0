"""One operation inside the agent: what its runner reads and writes, and the updates that follow."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from sandbox_agent.jobs.capture import Capture, Storage
from sandbox_agent.manager import Detach, Listener
from sandbox_agent.shared.budget import Budget
from sandbox_agent.shared.channel import Channel
from sandbox_agent.wire import sandbox_pb2 as wire

QUIET_SECONDS = 0.05
"""An operation that ends sooner than this gets a single update."""
PROGRESS_SECONDS = 0.01
UPDATE_OUTPUT_BYTES = 1 << 20
STREAMS = (wire.STREAM_STDOUT, wire.STREAM_STDERR)
_OVERHEAD_BYTES = 2048
_PROMPT_BYTES = 64 << 10

Pace = Callable[[Callable[[], None]], None]
"""Takes a function that gives a listener one update, and calls it when that update could be sent.

Until then the output waits in the operation's own bounded buffers, instead of in the listener's queue.
"""

Runner = Callable[["Job"], Coroutine[Any, Any, wire.Result]]
"""Does one kind of operation, in a task of its own. To cancel the operation is to cancel that task.

It may raise an OperationError or an OSError, which become a Failure.
"""


@dataclass(slots=True, eq=False)
class _Watcher:
    listener: Listener
    pace: Pace | None
    offsets: dict[wire.Stream.ValueType, int]
    knows_start: bool = False
    is_queued: bool = False


class Job:
    def __init__(self, operation: wire.Operation, storage: Storage, streaming: Budget) -> None:
        command = operation.command
        self.operation = operation
        self.fed = Channel(streaming) if operation.streamed_input else None
        self.streams = {stream: Channel(streaming) for stream in STREAMS} if operation.streamed_output else {}
        self.captured = {
            stream: Capture(command.head_bytes, command.tail_bytes, storage) for stream in STREAMS
        }
        self.result: wire.Result | None = None
        self._started: tuple[int, str] | None = None
        self._watchers: list[_Watcher] = []
        self._timer: asyncio.TimerHandle | None = None
        self._delay = QUIET_SECONDS
        self._is_closed = False

    # ---- For the runner ----

    async def input(self) -> AsyncIterator[bytes]:
        """All of the input, inline and streamed. It ends only when the host says so."""
        if inline := self.operation.input:
            yield inline
        if self.fed:
            async for chunk in self.fed:
                yield chunk

    async def write(self, data: bytes, stream: wire.Stream.ValueType = wire.STREAM_STDOUT) -> None:
        """Add streamed output, waiting while the host is behind."""
        await self.streams[stream].write(data)

    def capture(self, data: bytes, stream: wire.Stream.ValueType = wire.STREAM_STDOUT) -> None:
        """Add a command's output, of which the head and the tail go to the listeners."""
        self.captured[stream].append(data)
        self._report_soon()

    def started(self, pid: int, log_path: str = "") -> None:
        """Listeners hear this once."""
        self._started = (pid, log_path)
        self._report_soon()

    # ---- For the manager ----

    def watch(self, listener: Listener, offsets: wire.Offsets | None, pace: Pace | None) -> Detach:
        seen = (offsets.stdout, offsets.stderr) if offsets else (0, 0)
        watcher = _Watcher(listener, pace, dict(zip(STREAMS, seen, strict=True)))
        self._watchers.append(watcher)
        if self.result:
            self._offer(watcher)
        elif self._started or any(buffer.size for buffer in self.captured.values()):
            self._report_soon()
        return partial(self._detach, watcher)

    def finish(self, result: wire.Result) -> None:
        self.result = result
        if self._timer:
            self._timer.cancel()
        if self.fed:
            self.fed.end()
            self.fed.confirm(self.fed.size)
        for channel in self.streams.values():
            channel.end()

    def report(self) -> None:
        """Bring each listener up to date."""
        self._timer = None
        self._delay = PROGRESS_SECONDS
        for watcher in self._watchers.copy():
            self._offer(watcher)

    def weight(self) -> int:
        """Roughly the bytes of memory that this holds."""
        return (
            _OVERHEAD_BYTES
            + self.operation.ByteSize()
            + (self.result.ByteSize() if self.result else 0)
            + sum(buffer.in_memory for buffer in self.captured.values())
            + sum(channel.size - channel.confirmed for channel in self.streams.values())
        )

    def spilled(self) -> int:
        """The bytes of output that this holds on disk."""
        return sum(buffer.kept - buffer.in_memory for buffer in self.captured.values())

    def leave_memory_budgets(self) -> None:
        """Stop counting against the memory for running operations. The output can still be read."""
        for buffer in self.captured.values():
            buffer.leave_memory_budget()
        for channel in self.streams.values():
            channel.leave_budget()

    def close(self) -> None:
        """Give back the room that the output takes, once every listener has had it."""
        self._is_closed = True
        if not self._watchers:
            self.leave_memory_budgets()
            for buffer in self.captured.values():
                buffer.close()

    def _detach(self, watcher: _Watcher) -> None:
        if watcher in self._watchers:
            self._watchers.remove(watcher)
            if self._is_closed:
                self.close()

    def _report_soon(self) -> None:
        if self._timer is None and self._watchers:
            self._timer = asyncio.get_running_loop().call_later(self._delay, self.report)

    def _offer(self, watcher: _Watcher) -> None:
        """Tell a listener its news, or queue for a turn to. A result with little output needs no turn."""
        if watcher.pace is None or (self.result and self._untold(watcher) <= _PROMPT_BYTES):
            while self._tell(watcher):
                pass
        elif not watcher.is_queued:
            watcher.is_queued = True
            watcher.pace(partial(self._take_turn, watcher))

    def _take_turn(self, watcher: _Watcher) -> None:
        watcher.is_queued = False
        if self._tell(watcher):
            self._offer(watcher)

    def _untold(self, watcher: _Watcher) -> int:
        """At most how many bytes of output a listener has yet to get."""
        return sum(
            min(buffer.kept, buffer.size - watcher.offsets[stream])
            for stream, buffer in self.captured.items()
        )

    def _tell(self, watcher: _Watcher) -> bool:
        """Give a listener one update. True if the operation has ended, and more must follow."""
        # A listener may detach itself, or another, between two updates.
        if watcher not in self._watchers:
            return False
        update = wire.Update(id=self.operation.id)
        if self._started and not watcher.knows_start:
            update.started.pid, update.started.log_path = self._started
            watcher.knows_start = True
        room = UPDATE_OUTPUT_BYTES
        for stream, buffer in self.captured.items():
            if buffer.size > watcher.offsets[stream]:
                for offset, data in buffer.pieces(watcher.offsets[stream], room):
                    update.output.add(stream=stream, offset=offset, data=data)
                    watcher.offsets[stream] = offset + len(data)
                    room -= len(data)
        if self.result and room:
            update.result.CopyFrom(self.result)
            self._detach(watcher)
        if self.result or update.output or update.HasField("started"):
            watcher.listener(update)
        if room == 0 and self.result is None:
            # The rest of a flood will be out of date by the time that it could be sent.
            self._report_soon()
        return room == 0 and self.result is not None
