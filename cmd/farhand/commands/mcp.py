"""`farhand mcp`: serves a sandbox's tools over stdio."""

import asyncio
from contextlib import AsyncExitStack
from importlib.util import find_spec

from farhand.options.groups import WorkspaceOptions
from farhand.sandboxes import existing
from harness.errors import HarnessError


async def serve(options: WorkspaceOptions, sandbox: existing.AnyId = None) -> None:
    """Serve a sandbox's Bash and ViewImage to an MCP client, on stdin and stdout.

    A new sandbox is removed, with its files, when the client leaves. To keep the work, use --mount, or a
    sandbox that is already up. Nothing is copied in unless you ask.

    Example:
      farhand mcp --image my-project:dev --workspace . --mount
    """
    if not find_spec("mcp"):
        raise HarnessError("This needs the MCP SDK. Install it with: pip install 'farhand[mcp]'")

    from farhand.sandboxes.create import open_sandbox
    from harness import Hooks, Sandbox
    from harness.integrations.mcp import mcp_server, serve_stdio
    from sandbox_agent.shared.tasks import race

    opening = open_sandbox(options, sandbox, Hooks())
    # Serve while the sandbox starts: building its images can outlast a client's handshake.
    ready: asyncio.Future[Sandbox] = asyncio.Future()
    async with AsyncExitStack() as stack:

        async def hold() -> None:
            ready.set_result(await stack.enter_async_context(opening))
            await asyncio.Future()

        await race(hold(), serve_stdio(mcp_server(ready)))
