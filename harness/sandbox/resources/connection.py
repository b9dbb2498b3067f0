"""`ProcessConnection`: the operations on one process or terminal, and the last that was heard of it."""

import asyncio

from harness.sandbox.resources.client import ResourceClient
from sandbox_agent.shared.resources import MAX_INPUT_BYTES
from sandbox_agent.wire import sandbox_pb2 as wire

POLL_SECONDS = 60.0
"""How long one operation waits. Even one whose host has died then ends."""


class ProcessConnection:
    """Runs UseProcess operations for a handle and its streams.

    Attributes:
        client: The resource.
        state: Its newest description, without output.
        is_closed: It was closed through this connection.
    """

    def __init__(self, client: ResourceClient, state: wire.Resource) -> None:
        self.client = client
        self.state = state
        self.is_closed = False
        self._writing = asyncio.Lock()

    @property
    def ended(self) -> bool:
        """Whether the process is known to have ended."""
        return self.state.HasField("end")

    def operation(self, data: bytes = b"") -> wire.Operation:
        """Return a UseProcess operation with this input, for the caller to fill in."""
        operation = wire.Operation(input=data)
        operation.use_process.ref.CopyFrom(self.client.ref)
        return operation

    async def perform(self, operation: wire.Operation) -> wire.Resource:
        """Run an operation from `operation`, and return the state and the output that it brings."""
        resource = (await self.client.perform(operation)).resource
        self.update(resource)
        return resource

    async def use(self, use: wire.UseProcess, data: bytes = b"") -> wire.Resource:
        """Run a UseProcess operation with these steps and this input."""
        operation = self.operation(data)
        operation.use_process.MergeFrom(use)
        return await self.perform(operation)

    async def write(self, data: bytes, *, end: bool = False) -> None:
        """Send input of any size, which no other write through this connection splits."""
        async with self._writing:
            for start in range(0, len(data), MAX_INPUT_BYTES):
                if not (await self.perform(self.operation(data[start : start + MAX_INPUT_BYTES]))).stdin_open:
                    break
            if end:
                await self.use(wire.UseProcess(close_stdin=True))

    def update(self, resource: wire.Resource) -> None:
        """Record what a result says of the process."""
        if resource.HasField("end"):
            self.state.end.CopyFrom(resource.end)
        self.state.stdin_open &= resource.stdin_open
        if resource.kind == wire.RESOURCE_KIND_TERMINAL:
            self.state.terminal.columns = resource.terminal.columns
            self.state.terminal.rows = resource.terminal.rows
