"""Serves a sandbox's gRPC service on a loopback port, for hosts written in other languages."""

import asyncio
import tempfile
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

from harness.concurrency import to_completion
from harness.errors import UsageError
from harness.proxy import SandboxGoneError
from harness.sandbox.engine import Instance, find_engine
from harness.sandbox.sandbox import Hooks, Sandbox
from harness.sandbox.ticket import Ticket
from harness.sandbox.transport.calls import lost_error
from harness.sandbox.transport.routes import Splicer
from sandbox_agent.shared.streams import READ_BYTES, SocketStream

POLL_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where and how a gRPC client reaches a sandbox's agent. Made by `serve_endpoint`."""

    address: str
    """HOST:PORT on loopback, with no TLS."""
    token_file: Path
    """Holds the token that each call must carry. Only this user can read it."""
    _instance: Instance = field(repr=False)

    async def wait(self) -> str:
        """Wait until the sandbox has ended, and return what became of it."""
        while not (reason := await self._instance.ended()):
            await asyncio.sleep(POLL_SECONDS)
        return reason


@asynccontextmanager
async def serve_endpoint(
    ticket: str, *, port: int = 0, hooks: Hooks | None = None
) -> AsyncIterator[Endpoint]:
    """Forward connections from a loopback port to a sandbox's agent, for the length of an `async with` block.

    Only connected clients keep the sandbox's lease from running, unless it has a proxy for allowed hosts:
    this process then stays attached to serve that.

    Args:
        ticket: The sandbox's `ticket`.
        port: The port to listen on, or 0 for any free one.
        hooks: Callbacks for the network proxy.

    Raises:
        UsageError: The ticket is damaged, or the port cannot be used.
        SandboxLostError: The sandbox has stopped or was removed.
    """
    decoded = Ticket.decode(ticket)
    spec = decoded.spec
    instance = find_engine(spec.engine, spec.engine_options).instance(decoded.id, spec)

    async def dial() -> SocketStream:
        return SocketStream(*await asyncio.open_unix_connection(await instance.address(), limit=READ_BYTES))

    stack = AsyncExitStack()
    try:
        stack.push_async_callback(instance.close)
        if reason := await instance.ended():
            raise lost_error(decoded.id, SandboxGoneError(reason))
        if spec.has_proxy:
            await stack.enter_async_context(Sandbox.attach(ticket, hooks=hooks))
        splicer = Splicer(dial)
        stack.push_async_callback(splicer.close)
        try:
            server = await asyncio.start_server(splicer.accept, "127.0.0.1", port, limit=READ_BYTES)
        except (OSError, OverflowError) as error:
            raise UsageError(
                f"Cannot listen on port {port}: {error}. Choose another, or 0 for any."
            ) from error
        stack.callback(server.close)
        token_file = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="farhand-token-"))) / "token"
        token_file.touch(0o600)
        token_file.write_text(decoded.token)
        yield Endpoint(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", token_file, instance)
    finally:
        await to_completion(stack.aclose())
