"""Streams operations' input and output, with the Feed and Fetch calls.

They have a connection of their own, so that commands never queue behind them, and resume at their offset
when it drops.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from harness.proxy.connection import AgentConnection, CallError, messages, retry_delays
from harness.proxy.errors import ProtocolError, TransferError
from harness.proxy.pending import PendingOperations
from sandbox_agent.manager import OPERATION_VERSION, Detach, Listener
from sandbox_agent.shared.budget import ByteBudget
from sandbox_agent.shared.bulk import chunks
from sandbox_agent.shared.channel import CHUNK_BYTES, WINDOW_BYTES, Channel
from sandbox_agent.shared.grpc_library import grpc
from sandbox_agent.shared.tasks import race
from sandbox_agent.wire import sandbox_pb2 as wire
from sandbox_agent.wire.sandbox_pb2_grpc import SandboxServiceStub

_CONFIRM_BYTES = WINDOW_BYTES // 4
_UNCONFIRMED_BYTES = 2 * WINDOW_BYTES
"""The memory for all input that one sandbox has yet to confirm. Beyond it, each moves one chunk at a time."""
_REFUSALS = (wire.FAILURE_KIND_INTERRUPTED, wire.FAILURE_KIND_CONFLICT, wire.FAILURE_KIND_EXPIRED)
"""After these, whatever the agent has under the id is not this operation's."""


@dataclass(slots=True)
class _Streamed:
    """An operation with a stream, from its submission until it is acknowledged."""

    operation: wire.Operation
    result: wire.Result | None = None
    readers: int = 0
    is_acknowledged: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def was_refused(self) -> bool:
        return self.result is not None and self.result.failure.kind in _REFUSALS


class OperationStreams:
    """Tracks the operations that have streamed input or output, and moves that data."""

    def __init__(self, operations: PendingOperations, connection: AgentConnection) -> None:
        self._operations = operations
        self._connection = connection
        self._streamed: dict[str, _Streamed] = {}
        self._unconfirmed = ByteBudget(_UNCONFIRMED_BYTES)
        self._ping_ids = map(f"{secrets.token_hex(8)}.{{}}".format, itertools.count())

    def submit(self, operation: wire.Operation, listener: Listener, offsets: wire.Offsets | None) -> Detach:
        """Submit an operation that has a stream, and remember it for `feed` and `fetch`."""
        streamed = self._streamed.get(operation.id)
        if streamed is None or streamed.was_refused:
            streamed = self._streamed[operation.id] = _Streamed(operation)
        elif streamed.operation != operation:
            return self._operations.submit(operation, listener, offsets)
        is_attached = True

        def listen(update: wire.Update) -> None:
            if update.HasField("result") and streamed.result is None:
                streamed.result = update.result
                streamed.ended.set()
            if is_attached:
                listener(update)

        def detach() -> None:
            nonlocal is_attached
            is_attached = False

        self._operations.submit(operation, listen, offsets)
        return detach

    def acknowledge(self, operation_id: str) -> None:
        """Acknowledge an operation once it has no readers, who may need to fetch its output again."""
        if (streamed := self._streamed.get(operation_id)) and streamed.result:
            streamed.is_acknowledged = True
            if streamed.readers:
                return
            del self._streamed[operation_id]
        self._operations.acknowledge(operation_id)

    def release(self) -> None:
        """Send the acknowledgements that wait for readers."""
        for operation_id, streamed in self._streamed.items():
            if streamed.is_acknowledged:
                self._operations.acknowledge(operation_id)

    @property
    def has_readers(self) -> bool:
        """Whether any output is being fetched."""
        return any(streamed.readers for streamed in self._streamed.values())

    async def catch_up(self) -> None:
        """Wait for a ping's answer. The agent answers in order, so any earlier refusal has come by then."""
        await self.ping().wait()

    def ping(self) -> asyncio.Event:
        """Send a ping. The event is set by its answer."""
        answered = asyncio.Event()

        def listen(update: wire.Update) -> None:
            self._operations.acknowledge(update.id)
            answered.set()

        fields: dict[str, Any] = {"id": next(self._ping_ids), "boot_id": self._operations.boot_id}
        self._operations.submit(wire.Operation(version=OPERATION_VERSION, ping=wire.Ping(), **fields), listen)
        return answered

    async def feed(self, operation_id: str, source: AsyncIterable[bytes]) -> None:
        """Send an operation's input. Returns once all has arrived, or the operation has ended."""
        streamed = self._streamed.get(operation_id)
        if streamed is None or not streamed.operation.streamed_input:
            return
        await self._confirm_id(streamed)
        if streamed.result is None:
            unconfirmed = Channel(self._unconfirmed)
            try:
                await race(
                    _fill(unconfirmed, source),
                    _feed(self._connection, operation_id, unconfirmed),
                    streamed.ended.wait(),
                )
            finally:
                unconfirmed.leave_budget()

    async def fetch(self, operation_id: str, stream: wire.Stream.ValueType) -> AsyncIterator[bytes]:
        """Yield one of an operation's output streams. Raises TransferError if part of it is lost."""
        streamed = self._streamed.get(operation_id)
        if streamed is None or not streamed.operation.streamed_output:
            raise TransferError(f"{operation_id!r} has no streamed output, or it has been acknowledged.")
        streamed.readers += 1
        try:
            await self._confirm_id(streamed)
            async with contextlib.aclosing(self._fetch(streamed, stream)) as pieces:
                async for data in pieces:
                    yield data
        finally:
            streamed.readers -= 1
            if streamed.is_acknowledged and self._streamed.get(operation_id) is streamed:
                self.acknowledge(operation_id)

    async def _confirm_id(self, streamed: _Streamed) -> None:
        """Wait to learn whether a caller-chosen id was refused, since streams are found by id alone."""
        if streamed.operation.keep_result and streamed.result is None:
            await self.catch_up()

    async def _fetch(self, streamed: _Streamed, stream: wire.Stream.ValueType) -> AsyncGenerator[bytes, None]:
        """Stops short of the end only if the result says that the operation failed; otherwise that raises."""
        operation_id = streamed.operation.id
        offset = confirmed = 0
        waits = retry_delays()
        while not streamed.was_refused:
            try:
                async with self._connection.call(lambda channel: SandboxServiceStub(channel).Fetch) as call:
                    await call.write(wire.FetchRequest(id=operation_id, stream=stream, offset=offset))
                    response: wire.FetchResponse
                    async for response in messages(call):
                        if data := _new_bytes(response.chunk, offset):
                            offset += len(data)
                            yield data
                        if response.chunk.end:
                            return
                        if response.confirm or offset - confirmed >= _CONFIRM_BYTES:
                            confirmed, waits = offset, retry_delays()
                            await call.write(wire.FetchRequest(offset=offset))
            except CallError as error:
                if error.code is grpc.StatusCode.OUT_OF_RANGE:
                    raise TransferError(f"The output of {operation_id!r} was read already. {error}") from None
                if streamed.result and (error.code is grpc.StatusCode.NOT_FOUND or self._operations.failure):
                    if streamed.result.HasField("failure"):
                        return
                    message = (
                        f"The output of {operation_id!r} was lost after {offset:,} bytes, with its sandbox."
                    )
                    raise TransferError(message) from self._operations.failure
            await asyncio.sleep(next(waits))


def _new_bytes(chunk: wire.Chunk, offset: int) -> bytes:
    if chunk.offset > offset:
        raise ProtocolError(f"The sandbox's agent skipped output at offset {offset}.")
    return chunk.data[offset - chunk.offset :]


async def _fill(unconfirmed: Channel, source: AsyncIterable[bytes]) -> None:
    async for data in source:
        for start in range(0, len(data), CHUNK_BYTES):
            await unconfirmed.write(bytes(data[start : start + CHUNK_BYTES]))
    unconfirmed.end()
    await asyncio.Future()


async def _feed(connection: AgentConnection, operation_id: str, unconfirmed: Channel) -> None:
    waits = retry_delays()

    async def write(call: Any) -> None:
        # The status of a call that cannot be written to is the reader's to report.
        with contextlib.suppress(asyncio.InvalidStateError):
            async for request in chunks(unconfirmed, unconfirmed.confirmed, wire.FeedRequest):
                await call.write(request)
        await asyncio.Future()

    async def read(responses: AsyncIterator[wire.FeedResponse]) -> None:
        nonlocal waits
        async for response in responses:
            if response.offset > unconfirmed.confirmed:
                unconfirmed.confirm(response.offset)
                waits = retry_delays()

    while True:
        try:
            async with connection.call(lambda channel: SandboxServiceStub(channel).Feed) as call:
                await call.write(wire.FeedRequest(id=operation_id))
                await race(read(messages(call)), write(call))
                return
        except CallError as error:
            if error.code is grpc.StatusCode.OUT_OF_RANGE:
                raise ProtocolError(f"The sandbox's agent lost input that it had. {error}") from None
        await asyncio.sleep(next(waits))
