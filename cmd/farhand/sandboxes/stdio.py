"""Joins a command in a sandbox to this process's stdin, stdout and stderr."""

import asyncio
import codecs
import contextlib
import os
from collections.abc import AsyncIterable
from functools import partial

from farhand.display import terminal
from harness.concurrency import DaemonThread
from harness.sandbox import Completed, Process
from harness.text import harmless

_CHUNK_BYTES = 1 << 20


async def pipe(process: Process, *, with_stdin: bool) -> Completed:
    outputs = [
        asyncio.create_task(_copy(process.stdout, terminal.stdout)),
        asyncio.create_task(_copy(process.stderr, terminal.stderr)),
    ]
    tasks = [*outputs, asyncio.create_task(_feed(process))] if with_stdin else outputs
    try:
        await asyncio.gather(*outputs)
        return await process.wait()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _copy(chunks: AsyncIterable[bytes], stream: terminal.Stream) -> None:
    """A pipe or a file gets the exact bytes. A terminal gets text that it cannot obey."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace") if stream.is_terminal else None
    # On a thread, so that a reader who has stalled does not hold up Ctrl-C.
    with DaemonThread() as thread:
        async for chunk in chunks:
            data = harmless(decoder.decode(chunk)).encode() if decoder else chunk
            await thread.run(partial(stream.write_bytes, data))


async def _feed(process: Process) -> None:
    try:
        while data := await _read():
            await process.write(data)
    except OSError as error:
        # An early end would pass for the whole input.
        terminal.error(f"Could not read stdin: {error.strerror}.")
        process.cancel()
    else:
        await process.close_stdin()


async def _read() -> bytes:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    # A regular file cannot be waited for, and need not be.
    with contextlib.suppress(PermissionError):
        loop.add_reader(0, ready.set)
        try:
            await ready.wait()
        finally:
            loop.remove_reader(0)
    return os.read(0, _CHUNK_BYTES)
