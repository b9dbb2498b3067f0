"""A stop or a message that is sent right after a run was asked for reaches that run."""

import asyncio

import pytest

from harness import Agent
from harness.session.errors import SessionNotFoundError
from harness.session.memory import MemoryStore
from harness.testing import ScriptedModel, bash
from tests.agent.watching import text_of


def nested(start, depth):
    """Each level makes a task, and only the innermost calls `start`."""

    async def level():
        return (await asyncio.gather(start() if depth == 1 else nested(start, depth - 1)))[0]

    return asyncio.wait_for(level(), 60)


async def after(gate, run):
    await gate.wait()
    return await run


WRAPPERS = {
    "wait_for": lambda start, gate: asyncio.wait_for(start(), 60),
    "called 40 tasks deep": lambda start, gate: nested(start, 40),
    "held until the input is sent": lambda start, gate: after(gate, start()),
}


@pytest.fixture(params=["new", "resumed", "open"])
async def agent_for(request, box):
    """Makes an agent whose model has answered nothing that the test can see."""
    options = {"sandbox": box, "session": "s", "store": MemoryStore()}
    opened = []

    async def make(model):
        if request.param == "new":
            return Agent(model, workspace=False, **options)
        await Agent(ScriptedModel(["Earlier."]), workspace=False, **options).run("Before.")
        agent = Agent(model, resume=True, **options)
        if request.param == "open":
            opened.append(await agent.__aenter__())
        return agent

    yield make
    for agent in opened:
        await agent.__aexit__()


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
async def test_a_stop_ends_the_run_and_not_the_next(agent_for, wrap):
    replies = [bash("sleep 600")]
    agent, gate = await agent_for(ScriptedModel(lambda request: replies[-1])), asyncio.Event()

    running = asyncio.create_task(wrap(lambda: agent.run("Go."), gate))
    await agent.stop()
    gate.set()

    assert (await running).status == "stopped"
    replies.append("Done.")
    assert (await agent.run("Again.")).status == "finished"


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
async def test_a_message_follows_the_prompt_once(agent_for, wrap):
    model = ScriptedModel(lambda request: "Done.")
    agent, gate = await agent_for(model), asyncio.Event()

    running = asyncio.create_task(wrap(lambda: agent.run("First."), gate))
    await agent.send("Second.")
    gate.set()
    await running

    words = text_of(*model.requests[-1].messages).split()
    assert [word for word in words if word in ("First.", "Second.")] == ["First.", "Second."]


async def test_a_new_session_keeps_an_input_for_a_run_that_is_asked_for_later(box):
    model = ScriptedModel(lambda request: "Done.")
    agent = Agent(model, sandbox=box, workspace=False)
    await agent.send("Second.")
    await agent.run("First.")
    assert text_of(*model.requests[-1].messages).split() == ["First.", "Second."]


async def test_a_stop_for_a_run_that_never_started_spares_the_next(agent_for):
    agent = await agent_for(ScriptedModel(["Done."]))
    dropped = agent.run("Never.")
    await agent.stop()
    dropped.close()
    assert (await agent.run("Go.")).status == "finished"


async def test_an_input_for_a_session_that_does_not_exist_is_refused():
    with pytest.raises(SessionNotFoundError):
        await Agent(session="absent", resume=True).send("Hello.")
