"""Runs a command and gives its output to Harbor's callback as it comes."""

import codecs
from collections.abc import AsyncIterable, Sequence
from dataclasses import replace
from typing import Unpack

from harbor.environments.base import OutputCallback, OutputStream

from harness.sandbox import Completed, Sandbox
from harness.sandbox.commands import LARGEST_MAX_OUTPUT, CommandOptions
from sandbox_agent.shared.output import OutputBuffer
from sandbox_agent.shared.tasks import together


async def run_streamed(
    box: Sandbox, command: str | Sequence[str], report: OutputCallback, **options: Unpack[CommandOptions]
) -> Completed:
    """As `box.run`. `report` gets all of the output, and the result its two ends if it is very long."""
    stdout, stderr = (OutputBuffer(LARGEST_MAX_OUTPUT // 2, LARGEST_MAX_OUTPUT // 2) for _ in range(2))

    async def follow(chunks: AsyncIterable[bytes], name: OutputStream, kept: OutputBuffer) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        async for chunk in chunks:
            kept.append(chunk)
            if text := decoder.decode(chunk):
                await report(text, name)
        if text := decoder.decode(b"", final=True):
            await report(text, name)

    async with box.start(command, **options) as process:
        await together(follow(process.stdout, "stdout", stdout), follow(process.stderr, "stderr", stderr))
        done = await process.wait()
    if done.spawn_errno is not None:
        await report(f"{done.spawn_error}\n", "stderr")
    return replace(done, stdout=stdout.head + stdout.tail, stderr=stderr.head + stderr.tail)
