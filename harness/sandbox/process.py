"""`Process`, the handle on a running command, and `OutputStream`, its stdout or stderr."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator

from harness.concurrency import to_completion
from harness.errors import UsageError
from harness.sandbox.commands import Completed, input_bytes
from harness.sandbox.errors import OperationInterruptedError
from harness.sandbox.transport.calls import OperationClient
from sandbox_agent.shared.output import OutputBuffer
from sandbox_agent.shared.tasks import race, stop
from sandbox_agent.wire import sandbox_pb2 as wire

READ_AHEAD = 16 << 20
_CHUNK_OVERHEAD = 64
"""Added to each chunk's size, so that one-byte chunks cannot fill the host's memory."""


class OutputStream:
    """A command's stdout or stderr. Iterate over it with `async for` to get chunks of bytes.

    Nothing is dropped: once 16 MiB are unread, the command waits. That would deadlock a caller who waits for
    the command and never reads, so in that case the output goes to the result, cut to `max_output`.
    """

    def __init__(self, command: wire.Command) -> None:
        self._chunks: deque[bytes] = deque()
        self._ahead = 0
        self._changed = asyncio.Event()
        self._readers = 0
        self._ended = False
        self._awaited = False
        self._overflowed = False
        self._error: BaseException | None = None
        self._limits = (command.head_bytes, command.tail_bytes)
        self._overflow = OutputBuffer(*self._limits)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._readers += 1
        try:
            while chunk := await self.receive():
                yield chunk
        finally:
            self._readers -= 1
            self._changed.set()

    async def read(self) -> bytes:
        """Read until the stream ends, and return all that was unread. Raises as `receive` does."""
        return b"".join([chunk async for chunk in self])

    async def receive(self) -> bytes:
        """Wait for the next chunk. Returns b"" at the end.

        Raises:
            UsageError: `Process.wait` has taken the output, since nobody was reading it.
            SandboxError: The output was cut off, as when the sandbox is lost or the process is closed.
        """
        while not (self._chunks or self._ended or self._overflowed):
            await self._change()
        if self._overflowed:
            raise UsageError("wait() has taken this output. Start to read a long stream before you wait.")
        if not self._chunks:
            if self._error:
                raise self._error
            return b""
        self._ahead -= len(self._chunks[0]) + _CHUNK_OVERHEAD
        self._changed.set()
        return self._chunks.popleft()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    async def _put(self, data: bytes) -> None:
        while self._ahead >= READ_AHEAD:
            if self._awaited and not self._readers:
                self._overflow, self._overflowed, self._ahead = self._unread(), True, 0
                self._chunks.clear()
            else:
                await self._change()
        if self._overflowed:
            self._overflow.append(data)
        elif data:
            self._chunks.append(data)
            self._ahead += len(data) + _CHUNK_OVERHEAD
        self._changed.set()

    def _unread(self) -> OutputBuffer:
        if self._overflowed:
            return self._overflow
        unread = OutputBuffer(*self._limits)
        for chunk in () if self._readers else self._chunks:
            unread.append(chunk)
        return unread

    def _note_waiter(self) -> None:
        self._awaited = True
        self._changed.set()

    def _end(self, error: BaseException | None) -> None:
        self._ended, self._error = True, error
        self._changed.set()


class Process:
    """A running command, made by `Sandbox.start`.

    Attributes:
        stdout: Its output, as an `OutputStream`.
        stderr: Its error output, which is empty with `merge_output`.
    """

    def __init__(
        self,
        caller: OperationClient,
        operation: wire.Operation,
        source: AsyncIterator[bytes] | None,
        open_stdin: bool,
    ) -> None:
        self.stdout = OutputStream(operation.command)
        self.stderr = OutputStream(operation.command)
        self._stdin: asyncio.Queue[bytes | None] = asyncio.Queue(1)
        self._stdin_open = open_stdin
        if open_stdin:
            source = self._stdin_chunks(source)
        operation.streamed_input = source is not None
        operation.streamed_output = True
        self._caller = caller
        self._call = caller.submit(operation)
        self._task = asyncio.create_task(self._run(source))
        self._task.add_done_callback(self._end)
        caller.opened.add(self)

    @property
    def pid(self) -> int | None:
        """The process id in the sandbox. None until the agent has reported it, within about 50 ms."""
        started = self._call.state.started
        return started.pid if started else None

    @property
    def done(self) -> bool:
        """Whether the command has ended. Some of its output may still be unread."""
        return self._call.state.result is not None

    async def write(self, data: bytes | str) -> None:
        """Send bytes, or text as UTF-8, to stdin. This waits while the command is not reading.

        Once the command has ended, the data is discarded.

        Raises:
            UsageError: The command was not started with `open_stdin`, or its stdin has been closed.
        """
        if not self._stdin_open:
            raise UsageError("This command's stdin is closed. Start it with open_stdin=True to write to it.")
        await self._queue_stdin(input_bytes(data))

    async def close_stdin(self) -> None:
        """Close stdin after all that was written. It is safe to repeat."""
        if self._stdin_open:
            await self._queue_stdin(None)
            self._stdin_open = False

    def cancel(self) -> None:
        """Kill the command and all its descendants, without waiting. `wait` then gives the result."""
        self._call.cancel()

    async def wait(self) -> Completed:
        """Wait for the command to end. Cancelling the wait leaves it running.

        Returns:
            The result, which holds the output that has not been read from `stdout` and `stderr`.

        Raises:
            SandboxError: As for `Sandbox.run`, or the process was closed before it had a result.
        """
        self.stdout._note_waiter()
        self.stderr._note_waiter()
        await asyncio.wait([self._task])
        if (error := self._error()) and not (self._task.cancelled() and self.done):
            raise error
        return Completed.of(
            self._caller.command_result(self._call), self.stdout._unread(), self.stderr._unread()
        )

    async def aclose(self) -> None:
        """Kill the command if it still runs, and stop fetching its output. It is safe to repeat."""
        await to_completion(stop([self._task]))

    async def _run(self, source: AsyncIterator[bytes] | None) -> None:
        sinks = {wire.STREAM_STDOUT: self.stdout._put}
        if not self._call.state.operation.command.merge_output:  # Each stream costs a call of its own.
            sinks[wire.STREAM_STDERR] = self.stderr._put
        await self._call.finish(source, sinks)
        self._caller.command_result(self._call)

    def _error(self) -> BaseException | None:
        if self._task.cancelled():
            return OperationInterruptedError("The handle was closed before the command's output had ended.")
        return self._task.exception()

    def _end(self, task: object) -> None:
        # A task that is cancelled before its first step never gets to cancel its call.
        self._call.release()
        self._caller.opened.discard(self)
        self.stdout._end(self._error())
        self.stderr._end(self._error())

    async def _stdin_chunks(self, first: AsyncIterator[bytes] | None) -> AsyncIterator[bytes]:
        if first:
            async for chunk in first:
                yield chunk
        while (data := await self._stdin.get()) is not None:
            yield data

    async def _queue_stdin(self, data: bytes | None) -> None:
        await race(self._stdin.put(data), asyncio.wait([self._task]))
