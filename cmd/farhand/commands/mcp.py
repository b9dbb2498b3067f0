"""farhand mcp."""

import asyncio
from contextlib import AsyncExitStack
from importlib.util import find_spec
from typing import Annotated

import typer

from farhand.options.base import flag_name
from farhand.options.groups import WorkspaceOptions
from farhand.sandboxes import tickets
from harness.errors import HarnessError, UsageError


async def serve(
    options: WorkspaceOptions,
    sandbox: Annotated[
        str | None,
        typer.Option(metavar="ID", help="One from `farhand sandbox up`.", autocompletion=tickets.complete),
    ] = None,
) -> None:
    """Serve a sandbox's Bash and ViewImage to an MCP client, on stdin and stdout.

    A new sandbox is removed, with its files, when the client leaves. To keep the work, use --mount, or a
    sandbox that is already up. Nothing is copied in unless you ask.

    Example:
      farhand mcp --image my-project:dev --workspace . --mount
    """
    if not find_spec("mcp"):
        raise HarnessError("This needs the MCP SDK. Install it with: pip install 'farhand[mcp]'")
    if sandbox is not None and (fixed := options.model_fields_set):
        raise UsageError(f"{flag_name(min(fixed))} cannot change in a sandbox that is already up.")

    from farhand.sandboxes.create import create_sandbox
    from harness import Hooks, Sandbox
    from harness.integrations.mcp import mcp_server, serve_stdio
    from sandbox_agent.shared.tasks import race

    # A first start builds images, for longer than a client waits to be greeted.
    ready: asyncio.Future[Sandbox] = asyncio.Future()
    async with AsyncExitStack() as stack:

        async def hold() -> None:
            if sandbox is None:
                box = await create_sandbox(options, Hooks())
                stack.push_async_callback(box.destroy)
            else:
                box = await stack.enter_async_context(Sandbox.attach(tickets.find(sandbox)))
            ready.set_result(box)
            await asyncio.Future()

        await race(hold(), serve_stdio(mcp_server(ready)))
