"""What an operation manager does. The local manager and the host's proxy share this interface."""

from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Protocol

from sandbox_agent.wire import sandbox_pb2 as wire

PROTOCOL_VERSION = 1
OPERATION_VERSION = 1

MAX_MESSAGE_BYTES = 4 << 20
MAX_PAYLOAD_BYTES = MAX_MESSAGE_BYTES - (64 << 10)
"""The largest operation or result, which leaves room in a message for what goes round it."""

Listener = Callable[[wire.Update], None]
"""Called on the event loop with each update. It must not block, raise, or change the update."""

Detach = Callable[[], None]
"""Stops the updates to one listener. The operation goes on."""


class OperationManager(Protocol):
    """Runs each operation at most once, and reports its state. `proto/` gives the rules in full."""

    @property
    def boot_id(self) -> str:
        """The boot that new operations should name."""

    def submit(
        self, operation: wire.Operation, listener: Listener, offsets: wire.Offsets | None = None
    ) -> Detach:
        """Start the operation, or attach to its first run.

        The listener gets no output twice, and exactly one result, last. Every way of going wrong is a
        result: if the sandbox is gone, that is an interruption.
        """

    def cancel(self, operation_id: str) -> None:
        """End a submitted operation early. Its listeners still get a result."""

    def acknowledge(self, operation_id: str) -> None:
        """Say that the result is stored, so that it may be dropped."""

    async def feed(self, operation_id: str, chunks: AsyncIterable[bytes]) -> None:
        """Send an operation's streamed input, and then its end.

        Returns early if the operation ends first. If this raises or is cancelled, no end is sent.
        Call it once for an operation.
        """

    def fetch(
        self, operation_id: str, stream: wire.Stream.ValueType = wire.STREAM_STDOUT
    ) -> AsyncIterator[bytes]:
        """Read an operation's streamed output. Only its result says whether the bytes are whole.

        Start reading before the result is acknowledged.
        """
