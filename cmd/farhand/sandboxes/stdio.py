"""Joins a command in a sandbox to this process's stdin, stdout and stderr."""

import asyncio
import codecs
from collections.abc import AsyncIterable
from functools import partial

from farhand.display import terminal
from harness.concurrency import in_daemon_thread
from harness.sandbox import Completed, Process
from harness.sandbox.refusals import refusal_hint
from harness.text import harmless
from sandbox_agent.shared.tasks import stop

_CHUNK_BYTES = 1 << 20
_KEPT_BYTES = 4 << 10


async def pipe(process: Process, *, with_stdin: bool, explain_refusals: bool = False) -> Completed:
    """Copy the command's output out, and with `with_stdin` our stdin in, and return its result.

    With `explain_refusals`, name the flag that would give the command a privilege that it lacked.
    """
    ends = bytearray(), bytearray()
    outputs = [
        asyncio.create_task(_copy(process.stdout, terminal.stdout, ends[0])),
        asyncio.create_task(_copy(process.stderr, terminal.stderr, ends[1])),
    ]
    tasks = [*outputs, asyncio.create_task(_feed(process))] if with_stdin else outputs
    try:
        await asyncio.gather(*outputs)
        done = await process.wait()
        said = b"\n".join(ends).decode(errors="replace") + done.spawn_error
        if explain_refusals and (hint := refusal_hint(said)):
            terminal.warn(hint)
        return done
    finally:
        await stop(tasks)


async def _copy(chunks: AsyncIterable[bytes], stream: terminal.TerminalStream, end: bytearray) -> None:
    """Write the exact bytes to a pipe or a file. At a terminal, escape control characters.

    The last of them are kept in `end`.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace") if stream.is_terminal else None
    async for chunk in chunks:
        end[:] = (end + chunk[-_KEPT_BYTES:])[-_KEPT_BYTES:]
        data = harmless(decoder.decode(chunk)).encode() if decoder else chunk
        # On a thread, so that a reader who has stalled does not hold up Ctrl-C.
        await in_daemon_thread(partial(stream.write_bytes, data))


async def _feed(process: Process) -> None:
    try:
        while data := await terminal.read_stdin(_CHUNK_BYTES):
            await process.write(data)
    except OSError as error:
        # An early end would pass for the whole input.
        terminal.error(f"Could not read stdin: {error.strerror}.")
        process.cancel()
    else:
        await process.close_stdin()
