"""When the model is woken, and what it is shown. Real commands run in one shared sandbox."""

import asyncio
import uuid
from uuid import uuid4

import pytest

from harness import Agent, UsageError
from harness.llm.errors import ModelError
from harness.llm.types import Call
from harness.testing import ScriptedModel, bash, reply
from tests.agent.watching import answers, assert_each_extends_the_last, newest, text_of


class Gate:
    """A command that says it has begun, and ends when the test lets it."""

    def __init__(self, box):
        self._box = box
        self._path = f"/tmp/gate-{uuid.uuid4().hex}"
        self.command = f"echo begun; until [ -e {self._path} ]; do sleep 0.01; done; echo passed"

    async def open(self):
        await self._box.write_file(self._path, b"")


async def test_calls_of_one_response_run_at_once_and_share_a_turn(box):
    fifo = f"/tmp/{uuid.uuid4().hex}"
    await box.run(["mkfifo", fifo])
    model = ScriptedModel([reply(bash(f"cat {fifo}"), bash(f"echo through >{fifo}")), "Done."])

    outcome = await Agent(model, sandbox=box).run("Go.")

    assert (outcome.status, outcome.text, outcome.spent.turns) == ("finished", "Done.", 2)
    assert "through" in answers(model.requests[1])[0].content[0].text


async def test_a_long_command_costs_two_more_requests_and_its_result_comes_late(box):
    gate = Gate(box)

    async def script(request):
        if len(model.requests) == 2:
            await gate.open()
        return [bash(gate.command, wait=0.5), "Waiting.", "Done."][len(model.requests) - 1]

    model = ScriptedModel(script)
    outcome = await Agent(model, sandbox=box).run("Go.")

    assert (outcome.text, len(model.requests)) == ("Done.", 3)
    assert "still running" in newest(model.requests[1]).lower()
    assert "begun" in newest(model.requests[1])
    assert len(answers(model.requests[2])) == 1
    late = newest(model.requests[2])
    assert late.startswith("[Late result")
    assert gate.command in late
    assert "begun\npassed" in late
    assert_each_extends_the_last(model.requests)


async def test_a_message_reaches_the_model_without_waiting_for_a_command(box, events):
    gate = Gate(box)
    model = ScriptedModel([bash(gate.command, wait=600), "Noted.", "Done."])
    agent = Agent(model, sandbox=box, on_event=events)
    running = asyncio.create_task(agent.run("Go."))
    await events.until("call_output")

    await agent.send("Use tabs.", id="steer-1")
    await agent.send("Use tabs.", id="steer-1")
    await events.until("model_replied", lambda event: event.text == "Noted.")
    await gate.open()

    assert (await running).text == "Done."
    assert text_of(*model.requests[-1].messages).count("Use tabs.") == 1


async def test_a_message_cancels_the_request_in_flight(box):
    asked, cancelled = asyncio.Event(), asyncio.Event()

    async def script(request):
        if "Instead" in newest(request):
            return "Done."
        asked.set()
        try:
            await asyncio.Future()
        finally:
            cancelled.set()

    model = ScriptedModel(script)
    agent = Agent(model, sandbox=box)
    running = asyncio.create_task(agent.run("Go."))
    await asked.wait()
    await agent.send("Instead, rest.")

    assert (await running).text == "Done."
    assert cancelled.is_set()
    assert_each_extends_the_last(model.requests)


async def test_an_id_is_accepted_once_also_after_the_session_was_closed(box):
    model = ScriptedModel(["First."])
    agent = Agent(model, sandbox=box)
    await agent.run("Go.", id="job")

    again = await Agent(model, sandbox=box, session=agent.session, resume=True).run("Go.", id="job")

    assert (again.status, again.text, len(model.requests)) == ("finished", "First.", 1)


async def test_cancelling_one_call_leaves_the_other_running(box, events):
    gate = Gate(box)
    doomed = bash("echo doomed; sleep 600", wait=600)
    model = ScriptedModel([reply(doomed, bash(gate.command, wait=600)), "Done."])
    agent = Agent(model, sandbox=box, on_event=events)
    running = asyncio.create_task(agent.run("Go."))
    await events.until("call_output", lambda event: event.call_id == doomed.id)

    await agent.cancel(doomed.id)
    await events.until("call_finished")
    await gate.open()
    await running

    first, second = (answer.content[0].text for answer in answers(model.requests[1]))
    assert "cancelled" in first.lower()
    assert "passed" in second


@pytest.mark.parametrize("how", ["stop", "cancel the task"])
async def test_a_stopped_run_kills_its_commands_and_can_go_on(box, events, how):
    model = ScriptedModel([bash("echo $$; exec sleep 600", wait=600), "Done."])
    agent = Agent(model, sandbox=box, on_event=events)
    running = asyncio.create_task(agent.run("Go."))
    pid = (await events.until("call_output")).tail.strip()

    if how == "stop":
        await agent.stop()
    else:
        running.cancel()
    await asyncio.wait([running])

    assert events.of("run_finished")[0].status == "stopped"
    assert (await box.run(f"kill -0 {pid}")).exit_code == 1
    assert (await agent.run()).text == "Done."
    assert "cancelled" in newest(model.requests[1]).lower()


async def test_stop_when_idle_lets_a_call_end_and_starts_no_turn(box, events):
    gate = Gate(box)
    model = ScriptedModel([bash(gate.command)])
    agent = Agent(model, sandbox=box, on_event=events)
    running = asyncio.create_task(agent.run("Go."))
    await events.until("call_output")

    await agent.stop("idle")
    await gate.open()

    assert (await running).status == "stopped"
    assert "passed" in events.of("call_finished")[0].content[0].text


async def test_a_stop_sent_while_nothing_ran_does_not_stop_the_next_run(box):
    agent = Agent(ScriptedModel(["One.", "Two."]), sandbox=box)
    await agent.run("Go.")
    await agent.stop()

    assert (await agent.run("Again.")).text == "Two."


async def test_an_open_session_is_woken_between_runs_by_another_sender(box):
    async with Agent(ScriptedModel(["One.", "Two."]), sandbox=box) as agent:
        await agent.run("Go.")
        waiting = asyncio.create_task(agent.wait_for_message())
        await Agent(session=agent.session, resume=True).send("Again.")
        await waiting

        assert (await agent.run()).text == "Two."


async def test_repeated_and_empty_call_ids_become_distinct(box):
    def calls(*ids):
        return reply(*(Call(id=id, name="Bash", arguments='{"command": "true"}') for id in ids))

    model = ScriptedModel([calls("a", "a", ""), calls("a", "call_2_1"), "Done."])
    await Agent(model, sandbox=box).run("Go.")

    ids = [answer.call_id for answer in answers(model.requests[-1])]
    assert len(set(ids)) == 5
    assert ids[0] == "a"
    assert all(ids)


async def test_a_providers_call_ids_are_kept_and_a_repeated_one_keeps_its_shape(box):
    given = [
        "functions.Bash:0",
        "functions.Bash:0",
        "functions.Bash:0",
        "call_x__thought__" + "Ab+/" * 300,
        "a\nb",
    ]
    model = ScriptedModel(
        [*(Call(id=id, name="Bash", arguments='{"command": "true"}') for id in given), "Done."]
    )
    await Agent(model, sandbox=box).run("Go.")

    ids = [answer.call_id for answer in answers(model.requests[-1])]
    assert ids == ["functions.Bash:0", "functions.Bash:1", "functions.Bash:2", given[3], "call_5_1"]


@pytest.mark.parametrize(
    ("budget", "requests"), [({"max_turns": 2}, 2), ({"max_cost": 0.25}, 3)], ids=["turns", "cost"]
)
async def test_a_budget_ends_the_run_and_a_resume_gets_it_afresh(box, budget, requests):
    model = ScriptedModel(lambda request: bash("true"), cost=0.1)
    agent = Agent(model, sandbox=box, **budget)

    assert (await agent.run("Go.")).status == "out_of_budget"
    assert len(model.requests) == requests
    await agent.run()
    assert len(model.requests) == 2 * requests


async def test_a_time_budget_ends_a_command_that_is_still_running(box, events):
    model = ScriptedModel([bash("sleep 600", wait=600)])
    outcome = await Agent(model, sandbox=box, max_time=0.5, on_event=events).run("Go.")

    assert outcome.status == "out_of_budget"
    assert len(events.of("call_finished")) == 1


async def test_a_cost_budget_on_an_unpriced_model_is_refused(box):
    with pytest.raises(UsageError, match="price"):
        await Agent(ScriptedModel([]), sandbox=box, max_cost=1).run("Go.")


async def test_a_failed_request_fails_the_run_and_is_sent_again_on_resume(box):
    model = ScriptedModel([ModelError("The provider is down."), "Done."])
    agent = Agent(model, sandbox=box)

    failed = await agent.run("Go.")

    assert (failed.status, failed.reason) == ("failed", "The provider is down.")
    assert (await agent.run()).text == "Done."
    assert model.requests[0] == model.requests[1]


async def test_an_empty_reply_waits_for_running_calls_and_otherwise_finishes(box, events):
    gate = f"/tmp/gate-{uuid4().hex}"
    waiting = bash(f"until [ -e {gate} ]; do sleep 0.01; done; echo built", wait=0)
    model = ScriptedModel([waiting, reply(), reply(" ")])
    run = asyncio.create_task(Agent(model, sandbox=box, check="true", on_event=events).run("Go."))
    await events.until("model_replied", lambda event: event.turn == 2)
    await box.run(f"touch {gate}")
    outcome = await run

    assert (outcome.status, outcome.check.passed, len(model.requests)) == ("finished", True, 3)
    assert "built\n[Exit code 0.]" in newest(model.requests[-1])


async def test_replies_cut_off_with_no_call_are_no_success_and_no_endless_loop(box):
    model = ScriptedModel(lambda request: reply(stop="length"))
    outcome = await Agent(model, sandbox=box).run("Go.")

    assert (outcome.status, len(model.requests)) == ("failed", 3)
