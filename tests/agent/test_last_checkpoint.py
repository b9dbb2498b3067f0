import asyncio

from harness import Agent
from harness.testing.model import ScriptedModel, bash
from harness.workspace import Workspace


async def test_a_slow_checkpoint_of_an_earlier_turn_does_not_pass_for_the_last(sessions, monkeypatch):
    ended, checkpoint = asyncio.Event(), Workspace.checkpoint

    async def slow(*arguments, **options):
        taken = await checkpoint(*arguments, **options)
        await ended.wait()
        return taken

    monkeypatch.setattr(Workspace, "checkpoint", slow)
    model = ScriptedModel([bash("echo one >> log"), bash("echo two >> log")])
    agent = Agent(model, max_turns=2, on_event=lambda event: event.type == "run_finished" and ended.set())
    assert (await agent.run("Write two lines.")).patch.endswith("+one\n+two\n")
    saved = [event.turn for event in await sessions.events(agent.session) if event.type == "workspace_saved"]
    assert saved == [0, 1, 2]


async def test_a_checkpoint_that_a_plain_reply_overtakes_is_still_its_own_turns(
    sessions, monkeypatch, events
):
    checkpoint = Workspace.checkpoint

    async def late(*arguments, **options):
        await events.until("model_replied", lambda event: event.turn == 2)
        return await checkpoint(*arguments, **options)

    monkeypatch.setattr(Workspace, "checkpoint", late)
    agent = Agent(ScriptedModel([bash("echo one >> log"), "Done."]), on_event=events, keep=False)
    await agent.run("Write a line.")

    fork = await sessions.fork(agent.session, at=1)
    assert (await sessions.workspace(fork)).diff().endswith(b"+one\n")
