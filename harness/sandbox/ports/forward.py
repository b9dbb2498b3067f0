"""Forwards a port on the host's loopback to a port on the sandbox's."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from harness.concurrency import to_completion
from harness.errors import HarnessError, UsageError
from harness.sandbox.errors import OperationError
from harness.sandbox.ports.connection import PortConnection, connect_operation, open_connection
from harness.sandbox.transport.calls import OperationClient
from sandbox_agent.shared.streams import join_streams
from sandbox_agent.shared.tasks import stop
from sandbox_agent.shared.tcp import MAX_CONNECTIONS, TcpListener, TcpStream

logger = logging.getLogger(__name__)

OnRefusal = Callable[[Exception], None]


class ForwardedPort:
    """A port on this machine's loopback that leads to a port in a sandbox. Get one from `Sandbox.forward`.

    Attributes:
        port: The port in the sandbox.
        address: The host and the port to connect to on this machine.
        url: That address, for a browser.
    """

    def __init__(
        self,
        client: OperationClient,
        port: int,
        local_port: int,
        on_refused: OnRefusal | None,
    ) -> None:
        connect_operation(port)
        if client.closed:
            raise UsageError(client.closed)
        if "connect" not in client.manager.kinds:
            raise OperationError("The sandbox's agent is too old to forward ports. Make a new sandbox.")
        if not isinstance(local_port, int) or not 0 <= local_port < 65536:
            raise UsageError(f"A local port is a number from 0 to 65535, not {local_port!r}.")
        try:
            self._listener = TcpListener(local_port, self._admit)
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise UsageError(
                f"Cannot listen on port {local_port}: {reason}. Choose another, or 0 for any."
            ) from error
        self._client = client
        self._on_refused = on_refused or (lambda error: logger.debug("Not forwarded: %s", error))
        self._tasks: set[asyncio.Task[None]] = set()
        self.port = port
        self.address = ("127.0.0.1", self._listener.port)
        self.url = f"http://127.0.0.1:{self._listener.port}"
        client.opened.add(self)

    def __repr__(self) -> str:
        return f"<ForwardedPort {self.url} to {self.port}>"

    async def aclose(self) -> None:
        """Stop listening, and reset the connections that are still open. It is safe to repeat."""
        self._client.opened.discard(self)
        self._listener.close()
        await to_completion(stop(list(self._tasks)))

    def _admit(self, connection: socket.socket) -> None:
        near = TcpStream(connection)
        if len(self._tasks) >= MAX_CONNECTIONS:
            near.reset()
            self._on_refused(OperationError(f"{MAX_CONNECTIONS} connections are open, which is the limit."))
            return
        task = asyncio.create_task(self._carry(near))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: connection.close())  # In case it was cancelled before it began.

    async def _carry(self, near: TcpStream) -> None:
        try:
            far = await open_connection(self._client, connect_operation(self.port))
        except (HarnessError, OSError) as error:
            near.reset()
            self._on_refused(error)
            return
        await _join(near, far)


async def _join(near: TcpStream, far: PortConnection) -> None:
    with suppress(OSError):
        try:
            with near:
                await join_streams(near, far)
            await far.wait()
        finally:
            await far.reset()
