"""The host's end of Feed and Fetch. They have a connection of their own, so that commands never queue
behind them, and go on from where they were when it drops.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable
from typing import Any

from harness.proxy.errors import ProtocolError, TransferError
from harness.proxy.line import CallError, Line, messages, pauses
from sandbox_agent.bulk import CHUNK_BYTES, chunks
from sandbox_agent.channel import WINDOW_BYTES, Channel
from sandbox_agent.grpc_library import grpc
from sandbox_agent.tasks import race
from sandbox_agent.wire import sandbox_pb2 as wire
from sandbox_agent.wire.sandbox_pb2_grpc import SandboxServiceStub

_CONFIRM_BYTES = WINDOW_BYTES // 4
_REFUSALS = (wire.FAILURE_KIND_INTERRUPTED, wire.FAILURE_KIND_CONFLICT, wire.FAILURE_KIND_EXPIRED)
"""After these, whatever output the agent has under the id is not this operation's."""

Outcome = asyncio.Future[wire.Result]
"""An operation's result, once the control stream has brought it."""


async def feed(line: Line, operation_id: str, source: AsyncIterable[bytes], outcome: Outcome) -> None:
    unconfirmed = Channel()

    async def fill() -> None:
        async for data in source:
            for start in range(0, len(data), CHUNK_BYTES):
                await unconfirmed.write(bytes(data[start : start + CHUNK_BYTES]))
        unconfirmed.end()
        await asyncio.Future()

    async def ended() -> None:
        await asyncio.shield(outcome)

    async def send() -> None:
        for pause in pauses():
            try:
                await _feed_once(line, operation_id, unconfirmed)
                return
            except CallError as error:
                if error.code is grpc.StatusCode.OUT_OF_RANGE:
                    raise ProtocolError(f"The sandbox's agent lost input that it had. {error}") from None
                await asyncio.sleep(pause)

    await race(fill(), send(), ended())


async def _feed_once(line: Line, operation_id: str, unconfirmed: Channel) -> None:
    async def write(call: Any) -> None:
        # The status of a call that cannot be written to is the reader's to report.
        with contextlib.suppress(asyncio.InvalidStateError):
            async for chunk in chunks(unconfirmed, unconfirmed.confirmed):
                await call.write(wire.FeedRequest(chunk=chunk))
        await asyncio.Future()

    async def read(responses: AsyncIterator[wire.FeedResponse]) -> None:
        async for response in responses:
            unconfirmed.confirm(response.offset)

    async with line.call(lambda channel: SandboxServiceStub(channel).Feed) as call:
        await call.write(wire.FeedRequest(id=operation_id))
        await race(read(messages(call)), write(call))


async def fetch(
    line: Line,
    operation_id: str,
    stream: wire.Stream.ValueType,
    outcome: Outcome | None,
    is_lost: Callable[[], bool],
) -> AsyncGenerator[bytes, None]:
    """Stops short of the end only if the result says that the operation failed; otherwise that raises."""
    offset = confirmed = 0
    for pause in pauses():
        if outcome and _was_refused(outcome):
            return
        try:
            async with line.call(lambda channel: SandboxServiceStub(channel).Fetch) as call:
                await call.write(wire.FetchRequest(id=operation_id, stream=stream, offset=offset))
                response: wire.FetchResponse
                async for response in messages(call):
                    chunk = response.chunk
                    if chunk.offset > offset:
                        raise ProtocolError(f"The sandbox's agent skipped output at offset {offset}.")
                    if data := chunk.data[offset - chunk.offset :]:
                        offset += len(data)
                        yield data
                    if chunk.end:
                        return
                    if offset - confirmed >= _CONFIRM_BYTES:
                        confirmed = offset
                        await call.write(wire.FetchRequest(offset=offset))
        except CallError as error:
            if error.code is grpc.StatusCode.OUT_OF_RANGE:
                raise TransferError(f"The output of {operation_id!r} was already read. {error}") from None
            is_settled = outcome is None or outcome.done()
            if is_settled and (error.code is grpc.StatusCode.NOT_FOUND or is_lost()):
                break
        await asyncio.sleep(pause)
    if outcome is None or not outcome.result().HasField("failure"):
        raise TransferError(
            f"The sandbox no longer has the output of {operation_id!r}; {offset:,} bytes arrived."
        )


def _was_refused(outcome: Outcome) -> bool:
    return outcome.done() and outcome.result().failure.kind in _REFUSALS
