"""Inputs at ten times the usual size. Time must grow no faster than the job."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial

from benchmarks import folders
from benchmarks.rows import LINEAR, Row
from benchmarks.run import Run
from harness import Sandbox
from harness.bench.probes import command, in_sandbox
from harness.bench.sampling import Side, Stopwatch, expect
from harness.llm.adapter import ModelAdapter
from harness.llm.open import open_adapter
from harness.llm.types import Answer, AssistantMessage, Message, Request, Text, UserMessage
from harness.testing.model import bash
from harness.testing.servers import ChatServer, MessagesServer, ResponsesServer
from harness.tools.bash import Bash

Job = Callable[[Sandbox, int], Awaitable[float]]


async def measure(run: Run) -> None:
    jobs: list[tuple[str, int, Job]] = [
        ("bytes of output", 1_000_000, _output),
        ("bytes of stdin", 5_000_000, _stdin),
        ("bytes of script", 100_000, _script),
        ("bytes in a file, written and read", 10_000_000, _file),
        ("commands at once", 32, _at_once),
    ]
    async with Sandbox.open(run.image) as box:
        for what, usual, job in jobs:
            await _grow(run, what, usual, partial(_in, box, job))

        def moving(files: int) -> Side:
            folder = folders.make(run.scratch / str(files), files, 2000)
            return folders.there_and_back(folder, in_sandbox(box), box.upload, box.download)

        await _grow(run, "small files", 500, moving, rounds=2)
    for server_type in (ChatServer, ResponsesServer, MessagesServer):
        await _requests(run, server_type)


async def _grow(run: Run, what: str, usual: int, side: Callable[[int], Side], rounds: int = 5) -> None:
    usual = run.pick(usual, usual // 10)
    small, large = f"{usual:,}", f"{10 * usual:,}"
    got = await run.compare({small: side(usual), large: side(10 * usual)}, rounds, of=f"Size in {what}")
    for name, series in got.items():
        size, colon, thing = name.partition(":")
        if size == large:
            run.report(Row(f"{large} {what}{colon}{thing}", series, got[small + colon + thing], LINEAR))


def _in(box: Sandbox, job: Job, size: int) -> Side:
    return partial(job, box, size)


async def _output(box: Sandbox, size: int) -> float:
    with Stopwatch() as watch:
        done = await box.run(f"yes | head -c {size}", max_output=size)
    expect(done.stdout == b"y\n" * (size // 2), True, "Whether the output was whole")
    return watch.seconds


async def _stdin(box: Sandbox, size: int) -> float:
    data = bytes(size)
    with Stopwatch() as watch:
        done = await box.run("wc -c", stdin=data)
    expect(int(done.stdout), size, "The size of stdin")
    return watch.seconds


async def _script(box: Sandbox, size: int) -> float:
    script = "wc -c <<'END'\n" + ("x" * 99 + "\n") * (size // 100) + "END"
    with Stopwatch() as watch:
        done = await box.run(script)
    expect(int(done.stdout), size, "The size of a here-document")
    return watch.seconds


async def _file(box: Sandbox, size: int) -> float:
    data = b"0123456789" * (size // 10)
    with Stopwatch() as watch:
        await box.write_file("/opt/file", data)
        back = await box.read_file("/opt/file")
    expect(back == data, True, "Whether the file came back whole")
    await box.run("rm /opt/file")
    return watch.seconds


async def _at_once(box: Sandbox, count: int) -> float:
    one = command(in_sandbox(box))
    with Stopwatch() as watch:
        await asyncio.gather(*(one() for _ in range(count)))
    return watch.seconds


async def _requests(run: Run, server_type: type[ChatServer | ResponsesServer | MessagesServer]) -> None:
    """The CPU time of an adapter and its SDK. The server's is on another thread, and is not counted."""
    async with AsyncExitStack() as stack:

        def asking(turns: int) -> Side:
            server = stack.enter_context(server_type(lambda _: "Done."))
            adapter = open_adapter(server.model, base_url=server.url, api_key="unused")
            stack.push_async_callback(adapter.aclose)
            return _next_request(adapter, turns)

        await _grow(run, f"turns in a request to {server_type.wire}", 200, asking)


def _next_request(adapter: ModelAdapter, turns: int) -> Side:
    messages: list[Message] = [UserMessage(parts=(Text(text="Go on."),))]

    def add_turn() -> None:
        call = bash("cat notes.txt")
        answer = Answer(
            call_id=call.id, content=(Text(text="A line of a file, as a model reads it.\n" * 10),)
        )
        messages.extend(
            [AssistantMessage(parts=(call,), model=adapter.info.name), UserMessage(parts=(answer,))]
        )

    for _ in range(turns):
        add_turn()

    async def side() -> float:
        add_turn()
        request = Request("You are an agent.", (Bash().schema,), tuple(messages))
        with Stopwatch(time.thread_time) as watch:
            response = await adapter.complete(request, lambda _: None)
        expect(response.message.text, "Done.", "The model's reply")
        return watch.seconds

    return side
