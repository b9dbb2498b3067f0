"""Shrinking the context by cost, and in the background."""

import asyncio
import re
from dataclasses import replace

import pytest

from harness import Agent, Sandbox, Sessions
from harness.context.builder import Draft
from harness.llm.adapter import Prices
from harness.llm.errors import ModelError
from harness.llm.types import Request, Text, Thinking, UserMessage
from harness.session.items import Change, ContextReset
from harness.testing import ScriptedModel, bash, call, reply
from harness.testing.servers import SERVERS
from tests.agent.watching import answers, newest, text_of

PRICES = Prices(input=3e-6, cache_write=3.75e-6, cache_read=0.3e-6, output=15e-6)
FIRST_NOTE = re.compile(r"ReadOutput\(number=(\d+)\)")
TALK = "I have looked at this with care, and will now go on to the next thing. " * 12


def changes(events):
    return [(event.cause, change.what) for event in events.of("context_changed") for change in event.report]


@pytest.mark.parametrize("wire", SERVERS)
async def test_old_output_is_dropped_when_that_pays_and_can_be_read_again(box, events, wire):
    def script(request):
        if not (note := FIRST_NOTE.search(text_of(*request.messages))):
            return reply(Thinking(text="Hm."), bash("echo $RANDOM$RANDOM; seq 1500"))
        if "ReadOutput" not in [made.name for made in request.messages[-2].calls]:
            return reply(Thinking(text="Hm."), call("ReadOutput", number=int(note[1])))
        return "Done."

    name = "claude-sonnet-4-5" if wire == "anthropic" else "gpt-5"
    async with SERVERS[wire](script, name=name) as server:
        outcome = await Agent(
            server.model, base_url=server.url, sandbox=box, on_event=events, max_turns=60
        ).run("Go.")

    assert (outcome.text, server.refusals) == ("Done.", [])
    assert ("cost", "old tool outputs") in changes(events)
    first, *_, before, shrunk, last = server.requests[1:]
    assert answers(last)[-1].content == answers(first)[0].content
    assert answers(shrunk)[0].content[0].text.endswith("[Exit code 0.]")
    assert answers(shrunk)[-10:-1] == answers(before)[-9:], "recent output stays whole"


async def test_dropped_output_can_be_read_after_a_resume_in_another_sandbox(box):
    def script(request):
        return "Paused." if FIRST_NOTE.search(text_of(*request.messages)) else bash("echo $RANDOM; seq 1500")

    model = ScriptedModel(script, prices=PRICES)
    paused = await Agent(model, sandbox=box, tools=["Bash"], max_turns=60).run("Go.")
    reads = [call("ReadOutput", number=number) for number in (1, 0, 10_000, "1", True)]
    later = ScriptedModel([reply(*reads), "Done."])
    async with Sandbox.open(engine="host") as other:
        await Agent(later, sandbox=other, session=paused.session, resume=True).run("Read it.")

    good, *bad = answers(later.requests[-1])[-5:]
    assert good.content == answers(model.requests[1])[0].content
    assert all(answer.is_error for answer in bad)


async def test_turns_go_on_while_a_summary_is_written_and_it_keeps_words_skills_and_running_calls(
    events, tmp_path
):
    (skill := tmp_path / ".agents/skills/brew").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\ndescription: Tea.\n---\n" + "Warm the pot. " * 60)
    opening = iter([call("SkillUse", name="brew"), bash("sleep 600 # the server", wait=0)])
    may_answer, beside = asyncio.Event(), []

    async def script(request):
        if not request.tools:
            beside.append("asked")
            await may_answer.wait()
            return "It went well."
        if "It went well." in text_of(*request.messages):
            await agent.stop()
        if len(model.requests) == 4:
            await asyncio.shield(agent.send("Never use milk."))
        if beside:
            beside.append(f"beside-{len(beside)}")
            if len(beside) == 4:
                may_answer.set()
        return next(opening, None) or reply(Thinking(text="Hm."), TALK, bash(f"echo {''.join(beside[-1:])}"))

    model = ScriptedModel(script, context_window=12_000)
    agent = Agent(model, workspace=tmp_path, keep=False, on_event=events, max_turns=80)
    assert (await agent.run("Make tea.")).status == "stopped"

    assert ("filling", "messages") in changes(events)
    switched = next(request for request in model.requests if "It went well." in text_of(*request.messages))
    shown = text_of(*switched.messages)
    assert re.search(r"Make tea\..*(Warm the pot\. ){59}.*Never use milk\..*It went well", shown, re.DOTALL)
    assert all(f"beside-{number}\n" in shown for number in (1, 2, 3))
    assert "sleep 600 # the server" in newest(switched)
    assert not any(isinstance(part, Thinking) for message in switched.messages for part in message.parts)
    assert [event.purpose for event in events.of("billed")].count("summary") == 1


@pytest.mark.parametrize("failure", [ModelError("Down."), reply("")], ids=["error", "empty"])
async def test_a_background_summary_that_fails_loses_nothing_and_is_not_tried_every_turn(
    box, events, failure
):
    model = ScriptedModel(lambda r: reply(TALK, bash("true")) if r.tools else failure, context_window=12_000)
    outcome = await Agent(model, sandbox=box, max_turns=35, on_event=events).run("Go.")

    assert (outcome.status, changes(events)) == ("out_of_budget", [])
    assert sum(not request.tools for request in model.requests) == 1


async def test_resets_do_not_store_again_what_they_keep(box):
    model = ScriptedModel(lambda r: TALK * 6 if r.tools else "A summary.", context_window=12_000)
    async with Agent(model, sandbox=box) as agent:
        for number in range(40):
            await agent.run(f"This is rule {number}.")
    async with Sessions() as sessions:
        resets = [item for item in await sessions.store.read(agent.session) if isinstance(item, ContextReset)]

    stored = "".join(reset.model_dump_json() for reset in resets)
    assert len(resets) > 5
    assert max(stored.count(f"This is rule {number}.") for number in range(40)) <= 2
    assert TALK not in stored
    last = text_of(*[request for request in model.requests if request.tools][-1].messages)
    assert re.findall(r"rule (\d+)", last) == [str(number) for number in range(40)]


class LastTurnOnly:
    """A builder of a user's own, which knows only the three methods of the protocol."""

    def build(self, context, cache_key):
        return Request(context.system, context.tools, tuple(context.messages), cache_key)

    def review(self, context, model):
        return ["window"] if len(context.messages) > 5 else []

    def draft(self, context, model, cause, attempt):
        messages = (UserMessage(parts=(Text(text=context.task),)), *context.messages[-2:])
        report = (Change(action="compacted", what="messages", count=4, tokens=0),)
        return Draft(messages, report, replace(self.build(context, ""), tools=()), 100)


async def test_a_builder_of_ones_own_gets_its_summary_before_the_next_request(box):
    steps = iter([*(bash(f"echo {number}") for number in range(3)), "Done."])
    model = ScriptedModel(lambda request: next(steps) if request.tools else "All is well.", prices=PRICES)
    await Agent(model, sandbox=box, builder=LastTurnOnly()).run("Go.")

    assert (
        text_of(*model.requests[-1].messages)
        == "Go.\n[Earlier turns, summarised:]\nAll is well.\n2\n[Exit code 0.]"
    )
