"""A process that is stopped while it holds a lock makes the others wait, and harms none of them."""

import asyncio
import logging
import os
import signal
import subprocess
import sys
from contextlib import aclosing, closing, contextmanager

import pytest

from harness import Agent, SandboxSpec, locks
from harness.concurrency import to_completion
from harness.locks import interruptible, locked
from harness.session.inputs import Say
from harness.session.sqlite import SqliteStore
from harness.session.summary import Summary
from harness.testing import ScriptedModel, bash
from harness.testing.servers import ChatServer
from harness.testing.stores import said
from tests.agent.watching import Events
from tests.cli.driving import Farhand, through

STOPS_IN_A_COMMIT = """
import asyncio, signal
from harness.session.sqlite import SqliteStore, tables
from harness.session.summary import Summary

async def main(store):
    await store.create("sleeper", folder="", items=[], summary=Summary())
    append = tables.append
    tables.append = lambda *arguments: (append(*arguments), signal.raise_signal(signal.SIGSTOP))
    async with store.write("sleeper") as writer:
        await writer.append([], Summary(turns=1))

asyncio.run(main(SqliteStore()))
"""
STOPS_IN_A_FOLDER = """
import signal, sys
from harness.locks import locked
with locked(sys.argv[1]):
    signal.raise_signal(signal.SIGSTOP)
"""


@contextmanager
def stopped(program, *arguments):
    """A process that has stopped itself. It goes on when the block ends, if not before."""
    with subprocess.Popen([sys.executable, "-c", program, *arguments]) as process:
        try:
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
            yield process
        finally:
            process.send_signal(signal.SIGCONT)
    assert process.returncode == 0


@pytest.fixture
async def warnings(monkeypatch):
    """A queue of what waiters say. They say it at once."""
    monkeypatch.setattr(locks, "_PATIENCE", 0.05)
    queue, loop, handler = asyncio.Queue(), asyncio.get_running_loop(), logging.Handler()
    handler.emit = lambda record: loop.call_soon_threadsafe(queue.put_nowait, record.getMessage())
    locks.logger.addHandler(handler)
    yield lambda: asyncio.wait_for(queue.get(), 60)
    locks.logger.removeHandler(handler)


@pytest.fixture
async def store():
    async with aclosing(SqliteStore()) as store:
        await store.create("a", folder="", items=said("first"), summary=Summary())
        yield store


async def test_a_writer_says_for_whom_it_waits_and_goes_on_with_them(store, warnings):
    async with store.write("a") as writer:
        with stopped(STOPS_IN_A_COMMIT) as sleeper:
            appending = asyncio.gather(*(writer.append(said(text), Summary()) for text in "23"))
            words = await warnings()
            assert f"held by session sleeper (process {sleeper.pid}). That process is stopped" in words
            assert not appending.done()
        await appending
    assert await store.read("a") == said("first", "2", "3")
    assert (await store.info("sleeper")).summary.turns == 1


async def test_readers_do_not_wait_even_with_a_new_connection(store):
    with stopped(STOPS_IN_A_COMMIT), stopped(STOPS_IN_A_FOLDER, store.path.parent):
        async with aclosing(SqliteStore()) as reader, asyncio.timeout(60):
            assert len(await reader.sessions()) == 2
            assert await reader.read("a") == said("first")


async def test_a_write_that_is_cancelled_as_it_waits_never_happens(store, warnings):
    with stopped(STOPS_IN_A_COMMIT):
        async with aclosing(SqliteStore()) as other:
            posting = asyncio.create_task(other.post("a", Say(text="Never.")))
            await warnings()
            posting.cancel()
            await asyncio.wait([posting])
    async with store.write("a") as writer:
        assert await writer.mail(0) == []


async def test_a_run_that_waits_can_be_cancelled_and_then_resumed(sessions, warnings, tmp_path):
    flag, events = tmp_path / "flag", Events()
    model = ScriptedModel([bash(f"until [ -e {flag} ]; do sleep 0.01; done; echo once"), "Done."])
    agent = Agent(model, sandbox=SandboxSpec(engine="host"), workspace=False, on_event=events)
    running = asyncio.create_task(agent.run("Go."))
    await events.until("call_began")

    with stopped(STOPS_IN_A_COMMIT):
        flag.touch()
        await warnings()
        running.cancel()
        await asyncio.wait([running], timeout=60)
        assert running.cancelled()

    assert (await agent.run()).text == "Done."
    assert [event.content[0].text.split()[0] for event in events.of("call_finished")] == ["once"]


async def test_a_wait_for_a_folder_names_both_and_can_be_given_up(tmp_path, warnings):
    entered = []

    def enter():
        with locked(tmp_path, "the project's baseline"):
            entered.append(True)

    async def enter_unless_cancelled():
        with interruptible():
            await to_completion(asyncio.to_thread(enter))

    with stopped(STOPS_IN_A_FOLDER, tmp_path) as holder:
        patient, cancelled = (asyncio.create_task(enter_unless_cancelled()) for _ in range(2))
        assert f"for the project's baseline, which is held by process {holder.pid} " in await warnings()
        cancelled.cancel()
        await asyncio.wait([cancelled], timeout=60)
        assert (cancelled.cancelled(), entered) == (True, [])
    await patient
    assert entered == [True]


@pytest.mark.slow
def test_commands_say_for_whom_they_wait_and_one_interrupt_ends_them(project):
    def interrupt_as_it_waits(holder, *words):
        waiter = farhand.start(*words)
        assert f"process {holder.pid}" in next(line.decode() for line in waiter.stderr if b"Waiting" in line)
        waiter.send_signal(signal.SIGINT)
        assert waiter.wait(60) == 130, waiter.stderr.read()

    with closing(Farhand(project)) as farhand, ChatServer([bash("echo two >>notes.txt"), "Done."]) as server:
        run = ("run", "Go", "--engine", "host", *through(server))
        farhand(*run, "--session", "s")
        with stopped(STOPS_IN_A_COMMIT) as sleeper:
            for words in (run, ("resume", "s", "More"), ("send", "s", "Hi"), ("fork", "s")):
                interrupt_as_it_waits(sleeper, *words)
            assert "+two" in farhand("diff", "s").out
        with stopped(STOPS_IN_A_FOLDER, project) as holder:
            interrupt_as_it_waits(holder, "apply", "s")
        assert (project / "notes.txt").read_text() == "one\n"
        farhand("rm", "--force", "s", "sleeper")
        assert farhand("sessions").out == ""
