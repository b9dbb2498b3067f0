"""The host's end of Feed and Fetch. They have a connection of their own, so that commands never queue
behind them, and go on from where they were when it drops.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any

from harness.proxy.errors import ProtocolError, TransferError
from harness.proxy.line import CallError, Line, messages, pauses
from sandbox_agent.bulk import GapError, Receiver, Sender
from sandbox_agent.grpc_library import grpc
from sandbox_agent.tasks import race
from sandbox_agent.wire import sandbox_pb2 as wire
from sandbox_agent.wire.sandbox_pb2_grpc import SandboxServiceStub

Outcome = asyncio.Future[wire.Result]
"""An operation's result, once the control stream has brought it."""


async def feed(line: Line, operation_id: str, source: AsyncIterable[bytes], outcome: Outcome) -> None:
    sender = Sender()

    async def fill() -> None:
        await sender.fill(source)
        await asyncio.shield(outcome)

    async def ended() -> None:
        await asyncio.shield(outcome)

    async def send() -> None:
        for pause in pauses():
            try:
                return await _feed_once(line, operation_id, sender)
            except CallError:
                await asyncio.sleep(pause)
            except GapError as error:
                raise ProtocolError(f"The sandbox's agent lost input that it confirmed. {error}") from None

    await race(fill(), send(), ended())


async def _feed_once(line: Line, operation_id: str, sender: Sender) -> None:
    async def write(call: Any, offset: int) -> None:
        async for chunk in sender.chunks(offset):
            await call.write(wire.FeedRequest(chunk=chunk))
        await asyncio.Future()

    async def read(responses: AsyncIterator[wire.FeedResponse]) -> None:
        async for response in responses:
            sender.confirm(response.offset)

    async with line.call(lambda channel: SandboxServiceStub(channel).Feed) as call:
        await call.write(wire.FeedRequest(id=operation_id))
        responses: AsyncIterator[wire.FeedResponse] = messages(call)
        if first := await anext(responses, None):
            await race(read(responses), write(call, first.offset))


async def fetch(
    line: Line,
    operation_id: str,
    stream: wire.Stream.ValueType,
    outcome: Outcome | None,
    is_lost: Callable[[], bool],
) -> AsyncIterator[bytes]:
    """Stops short of the end only if the result says that the operation failed; otherwise that raises."""
    receiver = Receiver()
    for pause in pauses():
        try:
            async with line.call(lambda channel: SandboxServiceStub(channel).Fetch) as call:
                await call.write(wire.FetchRequest(id=operation_id, stream=stream, offset=receiver.offset))
                response: wire.FetchResponse
                async for response in messages(call):
                    if data := receiver.accept(response.chunk):
                        yield data
                    if receiver.ended:
                        return
                    await call.write(wire.FetchRequest(offset=receiver.offset))
        except GapError as error:
            raise ProtocolError(f"The sandbox's agent skipped output. {error}") from None
        except CallError as error:
            if error.code is grpc.StatusCode.OUT_OF_RANGE:
                raise TransferError(f"The output of {operation_id!r} was already read. {error}") from None
            is_settled = outcome is None or outcome.done()
            if is_settled and (error.code is grpc.StatusCode.NOT_FOUND or is_lost()):
                break
        await asyncio.sleep(pause)
    if outcome is None or not outcome.result().HasField("failure"):
        raise TransferError(
            f"The sandbox no longer has the output of {operation_id!r}; {receiver.offset:,} bytes arrived."
        )
