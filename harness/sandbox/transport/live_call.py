"""An operation that stays open while its caller reads and writes, as a connection or a watch does."""

import asyncio
from collections.abc import AsyncIterable
from typing import Self

from harness.concurrency import to_completion
from harness.errors import HarnessError, UsageError
from harness.sandbox.transfer.operations import os_error
from harness.sandbox.transport.calls import OperationClient
from sandbox_agent.shared.budget import ByteBudget
from sandbox_agent.shared.channel import Channel
from sandbox_agent.shared.tasks import stop, together
from sandbox_agent.wire import sandbox_pb2 as wire

ORPHAN_SECONDS = 60.0
"""How long such an operation waits for a host that has lost its connection."""


class LiveCall:
    """Submits an operation, and streams its input and output in a task that `aclose` ends.

    Attributes:
        input: What is written here is fed to the operation. It ends when the operation does.
    """

    def __init__(self, client: OperationClient, operation: wire.Operation, path: str | None = None) -> None:
        operation.streamed_output = True
        operation.orphan_seconds = ORPHAN_SECONDS
        self._client = client
        self._path = path
        self._call = client.submit(operation)
        self._is_open = asyncio.Event()
        self._call.on_started = self._is_open.set
        # With no budget to spare, a channel holds about one chunk.
        self.input, self._output = Channel(ByteBudget(0)), Channel(ByteBudget(0))
        self._error: HarnessError | OSError | None = None
        self._is_whole = False
        self._task = asyncio.create_task(self._run(self.input if operation.streamed_input else None))
        self._task.add_done_callback(self._finish)
        client.opened.add(self)

    async def opened(self) -> Self:
        """Wait until the agent has started the operation. If it could not, close this and raise why."""
        try:
            await self._is_open.wait()
            if self._call.state.started is None:
                raise self._error or self._client.error(self._call)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def read(self) -> bytes:
        """Wait for more output. Returns b"" at its end, or raises why it was cut short."""
        data = await self._output.read(self._output.confirmed)
        self._output.confirm(self._output.confirmed + len(data))
        if not data and not self._is_whole and self._error:
            raise self._error
        return data

    async def wait(self) -> None:
        """Wait until the operation has ended and its output has arrived. Raises if it failed."""
        await asyncio.wait([self._task])
        if self._error:
            raise self._error

    async def aclose(self) -> None:
        """Cancel the operation unless it has ended. It is safe to repeat."""
        self._client.opened.discard(self)
        if not self._task.done():
            self._error = self._error or UsageError(self._client.closed or "It was closed.")
            self._call.release()
            await to_completion(stop([self._task]))

    async def _run(self, source: AsyncIterable[bytes] | None) -> None:
        try:
            # The reader goes first, so that the result is not acknowledged before all has been read.
            await together(self._fetch(), self._await_result(source))
        except HarnessError as error:
            self._error = self._error or error

    async def _await_result(self, source: AsyncIterable[bytes] | None) -> None:
        await self._call.finish(source)
        self._error = self._error or self._failure()
        self.input.end()
        self._is_open.set()

    async def _fetch(self) -> None:
        manager = self._client.manager
        async for chunk in manager.fetch(self._call.id):
            await self._output.write(chunk)
        if self._call.state.result is None:
            await manager.catch_up()  # A failure ends the output too, and its result comes before this.
        self._error = self._error or self._failure()
        self._is_whole = self._error is None
        if self._error:
            self.input.end()
        self._output.end()

    def _failure(self) -> HarnessError | OSError | None:
        result = self._call.state.result
        if result is None or not result.HasField("failure"):
            return None
        if result.failure.kind == wire.FAILURE_KIND_OS_ERROR:
            return os_error(result.failure, self._path)
        return self._client.error(self._call)

    def _finish(self, _: object) -> None:
        self.input.end()
        self._output.end()
        self._is_open.set()
