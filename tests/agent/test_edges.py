"""What reaches a session as a run begins or ends, and what it learns or is told between runs."""

import asyncio
from dataclasses import replace

import pytest

from harness import Agent, Sessions, UsageError
from harness.llm.errors import ContextOverflowError, PicturesRefusedError
from harness.session.memory import MemoryStore
from harness.testing import ScriptedModel, bash, call
from harness.testing.servers import ChatServer
from harness.workspace import Workspace
from tests.agent.watching import newest, text_of
from tests.llm.histories import png


async def test_a_message_that_races_the_first_run_follows_its_prompt(box):
    model = ScriptedModel(lambda request: "Done.")
    agent = Agent(model, sandbox=box)

    running = asyncio.create_task(agent.run("First."))
    await agent.send("Second.")
    await running

    assert text_of(*model.requests[-1].messages).split() == ["First.", "Second."]


async def test_a_stop_that_races_the_first_run_stops_it(box):
    agent = Agent(ScriptedModel([bash("sleep 600")]), sandbox=box)
    running = asyncio.create_task(agent.run("Go."))
    await agent.stop()
    assert (await running).status == "stopped"


async def test_an_interrupt_during_the_last_checkpoint_does_not_stop_the_next_run(box, monkeypatch):
    checkpoint = Workspace.checkpoint

    async def interrupted(*arguments, **options):
        running.cancel()
        return await checkpoint(*arguments, **options)

    monkeypatch.setattr(Workspace, "checkpoint", interrupted)
    async with Agent(ScriptedModel([bash("true"), "Two."]), sandbox=box, max_turns=1) as agent:
        running = asyncio.create_task(agent.run("Go."))
        with pytest.raises(asyncio.CancelledError):
            await running
        assert (await agent.run("Again.")).text == "Two."


async def test_a_message_sent_during_the_check_is_mentioned_and_then_answered(box, events, tmp_path):
    model, flag = ScriptedModel(["One.", "Two."]), f"/tmp/{tmp_path.name}"
    agent = Agent(model, sandbox=box, check=f"until [ -e {flag} ]; do sleep 0.01; done", on_event=events)
    running = asyncio.create_task(agent.run("Go."))
    await events.until("notice", lambda notice: "Checking" in notice.text)

    await agent.send("Late.")
    await box.write_file(flag, b"")
    await running

    assert "has not reached the model" in events.of("notice")[-1].text
    await agent.run()
    assert newest(model.requests[1]) == "Late."


async def test_a_stop_ends_the_check(box, events):
    agent = Agent(ScriptedModel(["Done."]), sandbox=box, check="sleep 600", on_event=events)
    running = asyncio.create_task(agent.run("Go."))
    await events.until("notice", lambda notice: "Checking" in notice.text)

    await agent.stop()

    outcome = await running
    assert (outcome.status, outcome.check) == ("stopped", None)


async def test_a_checks_missing_file_costs_no_turn_and_one_that_vanishes_loses_no_outcome(box, tmp_path):
    file = tmp_path / "check.sh"
    model = ScriptedModel(lambda request: file.unlink() or "Done.")
    agent = Agent(model, sandbox=box, check="true", check_files={"/tmp/check.sh": str(file)})
    with pytest.raises(UsageError, match="no file or folder"):
        await agent.run("Go.")

    file.touch()
    outcome = await agent.run("Go.")

    assert (outcome.status, outcome.text, len(model.requests)) == ("failed", "Done.", 1)
    assert "The check could not run" in outcome.reason


async def test_a_store_that_is_falsy_when_empty_is_used(box):
    class Sized(MemoryStore):
        def __len__(self):
            return 0

    store = Sized()
    await Agent(ScriptedModel(["Done."]), sandbox=box, store=store).run("Go.")

    async with Sessions() as default:
        assert (len(await store.sessions()), await default.store.sessions()) == (1, [])


@pytest.mark.parametrize("took_one", [False, True])
async def test_only_a_model_that_never_took_a_picture_loses_the_tool(box, took_one):
    await box.write_file("/tmp/red.png", png().data)
    looks = [call("ViewImage", path="/tmp/red.png") for _ in range(1 + took_one)]
    model = ScriptedModel([*looks, PicturesRefusedError("No."), "Done.", "Again."])
    agent = Agent(model, sandbox=box)

    await agent.run("Look.")
    await agent.run("More.")

    offered = ["ViewImage" in [tool.name for tool in request.tools] for request in model.requests[-2:]]
    assert offered == [took_one, took_one]


async def test_a_window_that_the_server_once_named_does_not_bind_the_session_for_good(box):
    steps = iter([bash("seq 3000"), ContextOverflowError("Too long.", 2000), "Done.", "Read."])
    agent = Agent(ScriptedModel(lambda request: next(steps) if request.tools else "A summary."), sandbox=box)
    assert (await agent.run("Go.")).text == "Done."
    assert (await agent.run("word " * 4000)).status == "failed"

    assert (await agent.run()).text == "Read."


async def test_a_system_prompt_can_be_shortened_and_taken_away(box):
    model = ScriptedModel(lambda request: "Done.")
    session = (await Agent(model, sandbox=box, system_prompt="Be kind.\n\nBe brief.").run("Go.")).session
    for prompt in ("Be kind.", ""):
        await Agent(model, sandbox=box, session=session, resume=True, system_prompt=prompt).run("Go.")

    assert [request.system.count("Be ") for request in model.requests] == [2, 1, 0]


async def test_an_endpoint_from_the_environment_is_remembered(box, monkeypatch):
    with ChatServer(["One.", "Two."]) as first, ChatServer([]) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", first.url)
        session = (await Agent("openai-chat:local", sandbox=box).run("Go.")).session
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)

        assert (await Agent(sandbox=box, session=session, resume=True).run("More.")).text == "Two."


async def test_a_budget_on_cost_ends_a_run_whose_responses_come_with_none(box):
    model = ScriptedModel(lambda request: bash("true"))
    model.info = replace(model.info, priced=True)

    outcome = await Agent(model, sandbox=box, max_cost=1, max_turns=3).run("Go.")

    assert (outcome.status, len(model.requests)) == ("out_of_budget", 1)
