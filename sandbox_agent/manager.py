"""The interface of an operation manager, which the agent's local manager and the host's proxy share."""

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
        """The id of the agent's current boot, which new operations must carry."""

    def submit(
        self, operation: wire.Operation, listener: Listener, offsets: wire.Offsets | None = None
    ) -> Detach:
        """Start an operation, or attach to it if its id has been submitted before.

        Args:
            operation: What to run. Its id decides whether it is new.
            listener: Gets no output twice, and exactly one result, last. Every failure arrives as a
                result: if the sandbox is gone, that is an interruption.
            offsets: How much of each output stream the caller has already.

        Returns:
            A function that stops the updates to this listener.
        """

    def cancel(self, operation_id: str) -> None:
        """End a submitted operation early. Its listeners still get a result."""

    def acknowledge(self, operation_id: str) -> None:
        """Tell the manager that the caller has stored an operation's result, so that it may be dropped."""

    async def feed(self, operation_id: str, chunks: AsyncIterable[bytes]) -> None:
        """Send an operation's streamed input, and then its end.

        Returns early if the operation ends first. If this raises or is cancelled, no end is sent.
        Call it once for an operation.
        """

    def fetch(
        self, operation_id: str, stream: wire.Stream.ValueType = wire.STREAM_STDOUT
    ) -> AsyncIterator[bytes]:
        """Read one stream of an operation's streamed output. Only the result says whether it is complete.

        Start reading before the result is acknowledged.
        """
