"""One gRPC channel to a sandbox's agent, opened when it is needed and again after it drops."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

from harness.proxy.errors import AuthenticationError, ProtocolError
from harness.proxy.validation import excerpt
from sandbox_agent.shared.grpc_library import close_channel, grpc, open_channel
from sandbox_agent.shared.tasks import race
from sandbox_agent.shared.token import token_metadata

Address = str | os.PathLike[str] | Callable[[], Awaitable[str]]
"""A Unix socket's path, or a function that is asked for it before each dial, and may raise OSError."""

_Message = TypeVar("_Message")


class CallError(Exception):
    """A gRPC call failed in a way that a retry may mend."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code = code


class AgentConnection:
    """Makes authenticated gRPC calls to the agent at `address`."""

    def __init__(self, address: Address, token: str) -> None:
        self._address = address
        self._metadata = token_metadata(token)
        self._channel: grpc.aio.Channel | None = None
        self._calls: dict[Any, asyncio.Event] = {}
        self._dialling = asyncio.Lock()
        self._is_closed = False

    @contextlib.asynccontextmanager
    async def call(self, method: Callable[[grpc.aio.Channel], Any], *request: object) -> AsyncIterator[Any]:
        """Make a call that lasts for the block.

        Raises:
            CallError: gRPC failed in the block, and a retry may work.
            AuthenticationError: The agent refused the token.
            ProtocolError: The agent refused the call itself.
        """
        channel = await self._open()
        call = None
        try:
            with _translated_errors():
                call = method(channel)(*request, metadata=self._metadata)
                disconnected = self._calls[call] = asyncio.Event()
                # A call that is cancelled while it connects never wakes whoever waits to write to it.
                await race(call.wait_for_connection(), disconnected.wait())
                yield call
        except CallError:
            # gRPC would dial again by itself, but slowly, and at an address that may be stale.
            if channel is self._channel and channel.get_state() is not grpc.ChannelConnectivity.READY:
                await self.disconnect()
            raise
        finally:
            if call:
                del self._calls[call]
                call.cancel()

    async def disconnect(self) -> None:
        """End all calls and close the channel. The next call opens a new one."""
        channel, self._channel = self._channel, None
        if channel:
            for call, disconnected in self._calls.items():
                disconnected.set()
                call.cancel()
            await close_channel(channel)

    async def close(self) -> None:
        """Disconnect for good."""
        self._is_closed = True
        await self.disconnect()

    async def _open(self) -> grpc.aio.Channel:
        async with self._dialling:
            if not self._channel and not self._is_closed:
                try:
                    path = await self._address() if callable(self._address) else os.fspath(self._address)
                except OSError as error:
                    raise CallError(grpc.StatusCode.UNAVAILABLE, str(error)) from error
                if not self._is_closed:
                    self._channel = open_channel(path)
            if not self._channel:
                raise CallError(grpc.StatusCode.CANCELLED, "The connection is closed.")
            return self._channel


async def messages(call: AsyncIterable[_Message | None]) -> AsyncIterator[_Message]:
    """A call's responses. gRPC gives None for one that it cannot parse."""
    async for message in call:
        if message is None:
            raise ProtocolError("The sandbox's agent sent a malformed message. Make a new sandbox.")
        yield message


def retry_delays() -> Iterator[float]:
    """Yield the seconds to wait before each retry: a few milliseconds at first, then up to two seconds."""
    waited = 0.0
    while True:
        pause = min(max(waited / 20, 0.004), 2.0)
        waited += pause
        yield pause


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except grpc.aio.AioRpcError as error:
        details = excerpt(error.details())
        match error.code():
            case grpc.StatusCode.UNAUTHENTICATED:
                raise AuthenticationError(
                    "The sandbox's agent refused the token. Use the ticket that was made for this sandbox."
                ) from None
            case grpc.StatusCode.FAILED_PRECONDITION:
                raise ProtocolError(
                    f"The sandbox's agent shares no protocol version with this host. {details} "
                    "Use the release of Farhand that made the sandbox, or make a new one."
                ) from None
            case (
                grpc.StatusCode.INVALID_ARGUMENT
                | grpc.StatusCode.UNIMPLEMENTED
                | grpc.StatusCode.RESOURCE_EXHAUSTED
            ):
                raise ProtocolError(f"The host and the sandbox's agent are at odds: {details}") from None
        raise CallError(error.code(), details) from None
    except (asyncio.InvalidStateError, grpc.aio.BaseError) as error:
        raise CallError(grpc.StatusCode.UNAVAILABLE, excerpt(str(error))) from None
    except asyncio.CancelledError:
        # gRPC raises this in whoever waits on a call that another task has cancelled.
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise CallError(grpc.StatusCode.CANCELLED, "The connection was closed.") from None
