"""`ProxyManager`: runs operations in a sandbox over a gRPC control stream, which it reopens if it drops."""

import asyncio
import contextlib
import logging
import math
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any, Self

from harness.errors import HarnessError, UsageError
from harness.proxy.connection import Address, AgentConnection, CallError, messages, retry_delays
from harness.proxy.errors import (
    ProtocolError,
    ProxyClosedError,
    ProxyError,
    SandboxGoneError,
    SandboxSilentError,
)
from harness.proxy.pending import HEARTBEAT_SECONDS, PendingOperations
from harness.proxy.streams import OperationStreams
from harness.proxy.watchdog import Paused, Silence, Watchdog
from harness.tracing import active_tracer, traced
from sandbox_agent.manager import Detach, Listener
from sandbox_agent.shared.tasks import race
from sandbox_agent.wire import sandbox_pb2 as wire
from sandbox_agent.wire.sandbox_pb2_grpc import SandboxServiceStub

logger = logging.getLogger(__name__)

Ended = Callable[[], Awaitable[str | None]]
"""Asks the engine about the sandbox: None while it lives, else why it ended."""

_ASK_SECONDS = 0.25
_GREETING_SECONDS = 30
_FLUSH_SECONDS = 2


class ProxyManager:
    """An `OperationManager` whose operations run in a sandbox. Make one with `connect`.

    Operations stay pending while the connection is down. Once it cannot be made again, each ends with an
    "interrupted" failure, and `failure` says why.
    """

    def __init__(
        self, address: Address, token: str, ended: Ended | None, timeout: float, paused: Paused | None = None
    ) -> None:
        self._ended = ended
        self._timeout = timeout
        self._has_orders = asyncio.Event()
        self._operations = PendingOperations(self._has_orders.set)
        self._control = AgentConnection(address, token)
        self.bulk_connection = AgentConnection(address, token)
        """For calls that carry much data, or that belong to another of the agent's services."""
        self._streams = OperationStreams(self._operations, self.bulk_connection)
        self._answered = asyncio.Event()
        self._must_stop = asyncio.Event()
        self._connections = 0
        self._is_closing = False
        self._clock = asyncio.get_running_loop().time
        self._heartbeat_at = self._clock()
        self._watchdog = Watchdog(self, paused, timeout)
        self.silence_listeners = self._watchdog.listeners
        """Each is called every second while the agent owes an answer. Operations stay pending."""
        self._task = asyncio.create_task(self._run(), name="farhand-proxy")

    @classmethod
    async def connect(
        cls,
        address: Address,
        token: str,
        *,
        ended: Ended | None = None,
        paused: Paused | None = None,
        timeout: float = 60,
    ) -> Self:
        """Connect to an agent, retrying until it answers.

        Args:
            address: The path of its Unix socket, or an async function that returns one.
            token: The sandbox's secret.
            ended: Asks the engine why the sandbox ended. While it says None, reconnecting goes on.
            paused: Asks the engine whether the sandbox is paused.
            timeout: Seconds to keep trying at first, and later whenever the engine cannot say.

        Raises:
            SandboxGoneError: The sandbox has ended, or (as SandboxSilentError) the agent did not answer.
            AuthenticationError: The agent refused the token.
            ProtocolError: The agent speaks another protocol version.
        """
        proxy = cls(address, token, ended, timeout, paused)
        proxy.silence_listeners.add(proxy._give_up_connecting)
        try:
            async with asyncio.timeout(timeout):
                await proxy._answered.wait()
            proxy.silence_listeners.clear()
            if proxy.failure:
                raise proxy.failure
        except BaseException as error:
            await proxy._shut_down()
            if isinstance(error, TimeoutError):
                raise proxy._silent_error() from None
            raise
        return proxy

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    @property
    def boot_id(self) -> str:
        """The id of the agent's current boot. It changes when the sandbox restarts."""
        return self._operations.boot_id

    @property
    def host_id(self) -> str:
        """What the agent knows this manager by, across its connections."""
        return self._operations.host_id

    @property
    def environment(self) -> wire.Environment:
        """The shell, working directory, user and architecture that a command finds."""
        return self._operations.welcome.environment

    @property
    def kinds(self) -> frozenset[str]:
        """The kinds of operation that the agent knows."""
        return self._operations.kinds

    @property
    def failure(self) -> HarnessError | None:
        """Why every operation now ends as interrupted. None while the connection may still be made."""
        return self._operations.failure

    def submit(
        self, operation: wire.Operation, listener: Listener, offsets: wire.Offsets | None = None
    ) -> Detach:
        """Start an operation, or listen again to one with the same id. This does not wait.

        Args:
            operation: What to do.
            listener: Called with each update, the last of which holds the result.
            offsets: How much output the caller already has.

        Returns:
            A function that stops the calls to `listener`. The operation goes on.
        """
        streamed = operation.streamed_input or operation.streamed_output
        submit = self._streams.submit if streamed else self._operations.submit
        if tracer := active_tracer():
            return traced(tracer, operation, listener, lambda listen: submit(operation, listen, offsets))
        return submit(operation, listener, offsets)

    def cancel(self, operation_id: str) -> None:
        """Ask the agent to end an operation. Its listener still gets a result."""
        self._operations.cancel(operation_id)

    def acknowledge(self, operation_id: str) -> None:
        """Tell the agent that an operation's result is no longer needed."""
        self._streams.acknowledge(operation_id)

    def set_lease(self, seconds: float) -> None:
        """Set how long the sandbox lives on with no client and no running operation."""
        if math.isnan(seconds) or seconds < 0:
            raise UsageError(f"A lease is zero or more seconds, not {seconds}.")
        self._operations.set_lease(seconds)

    async def catch_up(self) -> None:
        """Wait until the agent has every order given so far, and listeners have heard of any refusal."""
        await self._streams.catch_up()

    async def feed(self, operation_id: str, chunks: AsyncIterable[bytes]) -> None:
        """Send an operation's streamed input. Returns once all has arrived, or the operation has ended."""
        await self._streams.feed(operation_id, chunks)

    def fetch(
        self, operation_id: str, stream: wire.Stream.ValueType = wire.STREAM_STDOUT
    ) -> AsyncIterator[bytes]:
        """Iterate over an operation's streamed output.

        Raises:
            TransferError: The operation succeeded, but part of its output cannot be had.
        """
        return self._streams.fetch(operation_id, stream)

    async def close(self) -> None:
        """Send the waiting orders, and disconnect. Operations go on in the sandbox, but end here."""
        self._streams.release()
        self._is_closing = True
        self._has_orders.set()
        try:
            # After a long silence, the agent would take a bare hang-up for a suspension.
            if not self._operations.is_settled or self._clock() - self._heartbeat_at > 2 * HEARTBEAT_SECONDS:
                await asyncio.wait([self._task], timeout=_FLUSH_SECONDS)
        finally:
            await self._shut_down()

    # ---- For the watchdog ----

    @property
    def is_waiting(self) -> bool:
        return not self._connections or self._operations.has_pending or self._streams.has_readers

    def keep_alive(self) -> None:
        if self._is_heartbeat_due():
            self._has_orders.set()

    def ping(self) -> None:
        if self._connections:
            self._streams.ping()

    async def redial(self) -> None:
        if self._connections:
            await self._control.disconnect()

    # ---- The control stream ----

    def _give_up_connecting(self, silence: Silence) -> None:
        if silence.is_too_long:
            self._operations.fail(SandboxSilentError(silence.describe()))
            self._must_stop.set()

    def _is_heartbeat_due(self) -> bool:
        return self._clock() - self._heartbeat_at >= 0.8 * HEARTBEAT_SECONDS

    def _next_request(self) -> wire.OperateRequest | None:
        request = self._operations.take() or (wire.OperateRequest() if self._is_heartbeat_due() else None)
        if request:
            self._heartbeat_at = self._clock()
        return request

    async def _shut_down(self) -> None:
        self._operations.fail(ProxyClosedError("The connection to the sandbox was closed by this host."))
        self._must_stop.set()
        await asyncio.wait([self._task])

    async def _run(self) -> None:
        try:
            await race(self._stay_connected(), self._watchdog.run(), self._must_stop.wait())
        except HarnessError as error:
            self._operations.fail(error)
        except Exception as error:
            logger.exception("The connection to a sandbox failed")
            self._operations.fail(ProxyError(f"The connection to the sandbox failed: {error!r}"))
        finally:
            self._answered.set()
            await self._control.close()
            await self.bulk_connection.close()

    async def _stay_connected(self) -> None:
        clock = self._clock
        waits = retry_delays()
        known_alive = asked = clock()
        while True:
            connections, began = self._connections, clock()
            try:
                await self._run_control_stream()
                if self._is_closing:
                    return
            except (CallError, TimeoutError) as error:
                logger.debug("No connection to a sandbox's agent: %r", error)
            finally:
                self._operations.disconnected()
            await self._control.disconnect()
            if self._connections > connections:
                known_alive = clock()
                if clock() - began > _ASK_SECONDS:
                    waits = retry_delays()
            elif clock() - asked >= _ASK_SECONDS:
                if await self._is_alive():
                    known_alive = clock()
                asked = clock()
            if clock() - known_alive > self._timeout:
                raise self._silent_error()
            await asyncio.sleep(next(waits))

    async def _is_alive(self) -> bool:
        """False if nobody can say. Raises if the sandbox has ended."""
        if not self._ended:
            return False
        try:
            reason = await self._ended()
        except Exception:
            logger.debug("The engine cannot say whether a sandbox lives", exc_info=True)
            return False
        if reason is not None:
            raise SandboxGoneError(reason)
        return True

    def _silent_error(self) -> SandboxSilentError:
        return SandboxSilentError(Silence(self._timeout, is_paused=False, is_too_long=True).describe())

    async def _run_control_stream(self) -> None:
        async with self._control.call(lambda channel: SandboxServiceStub(channel).Operate) as call:
            responses: AsyncIterator[wire.OperateResponse] = messages(call)
            async with asyncio.timeout(_GREETING_SECONDS):
                await call.write(self._operations.hello())
                first = await anext(responses, None)
            if not first or not first.HasField("welcome"):
                raise ProtocolError("The sandbox's agent did not begin with a greeting. Make a new sandbox.")
            self._operations.connected(first.welcome)
            self._connections += 1
            self._watchdog.has_heard = True
            self._answered.set()
            await race(self._read(responses), self._write(call))

    async def _read(self, responses: AsyncIterator[wire.OperateResponse]) -> None:
        async for response in responses:
            self._watchdog.has_heard = True
            self._operations.receive(response)
            # Whoever waited for this goes first: asking gRPC for the next message takes a while.
            await asyncio.sleep(0)

    async def _write(self, call: Any) -> None:
        # The status of a call that cannot be written to is the reader's to report.
        with contextlib.suppress(asyncio.InvalidStateError):
            while not self._is_closing:
                await self._has_orders.wait()
                self._has_orders.clear()
                if request := self._next_request():
                    await call.write(request)
            while request := self._next_request():
                await call.write(request)
            await call.done_writing()
        await asyncio.Future()
