"""Starts `server.py` in a sandbox, and talks to it."""

import asyncio
import contextlib
from pathlib import Path
from types import SimpleNamespace

SOURCE = Path(__file__).with_name("server.py").read_text()


@contextlib.asynccontextmanager
async def server_in(box, host="127.0.0.1"):
    """Yields its `port`, and `printed()`, which waits for the next number that it prints."""
    async with box.start(["python3", "-c", SOURCE, host]) as process:
        output, lines = aiter(process.stdout), []

        async def printed():
            text = b""
            while not lines:
                if (text := text + await anext(output)).endswith(b"\n"):
                    lines.extend(text.split())
            return int(lines.pop(0))

        yield SimpleNamespace(port=await printed(), printed=printed)


@contextlib.asynccontextmanager
async def dial(address, first=b""):
    reader, writer = await asyncio.open_connection(*address)
    with contextlib.closing(writer):
        writer.write(first)
        yield reader, writer


async def exchange(address, request):
    """Send all, end this side, and return all that comes back."""
    async with dial(address, request) as (reader, writer):
        writer.write_eof()
        return await reader.read()
