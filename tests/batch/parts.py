"""A model that serves any number of tasks, and ways to run a batch."""

import asyncio
import json
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from harness import SandboxSpec
from harness.batch import Batch, Task, read_results
from harness.batch.identity import BatchIdentity
from harness.batch.sandboxes import BATCH_LABEL
from harness.llm.types import Text
from harness.sandbox import list_sandboxes
from harness.testing.model import bash


def prompt_of(request):
    return next(part.text for part in request.messages[0].parts if isinstance(part, Text))


def obey(request):
    """Runs each line of the prompt as a command, a turn for each."""
    commands, turn = prompt_of(request).splitlines(), len(request.messages) // 2
    return bash(commands[turn]) if turn < len(commands) else "Done."


def task(id, prompt, model, *, image=None, workspace=None, **options):
    fields = {name: options.pop(name) for name in ("metadata", "session", "apply") if name in options}
    return Task(id, prompt, model, SandboxSpec(image=image), workspace, options=options, **fields)


async def run(results, tasks, watcher=None, **options):
    async with Batch(results, **options) as batch:
        for each in tasks:
            batch.add(each)
        return await batch.run(watcher)


def latest(results):
    return {result.id: result for result in read_results(results)}


async def containers(results):
    key = BatchIdentity.of(Path(os.path.realpath(results)), is_new=False).key
    return await list_sandboxes(labels={BATCH_LABEL: key})


def write_lines(path, *lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


@asynccontextmanager
async def farhand_batch(tasks, server, *flags, before=(), **how):
    """The command, started in the folder of its tasks."""
    process = await asyncio.create_subprocess_exec(
        *(*before, sys.executable, "-m", "farhand", "batch", tasks.name),
        *("--model", server.model, "--base-url", server.url, *flags),
        cwd=tasks.parent,
        env={**os.environ, "OPENAI_API_KEY": "the-key", "TERM": "xterm"},
        **{"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE, **how},
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.kill()
            await process.communicate()


async def ending(process):
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()
