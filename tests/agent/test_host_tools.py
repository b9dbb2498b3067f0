"""Tools that run on the host, in a real session. The simulation crashes them."""

import asyncio

import pytest

from harness import Agent, Sandbox
from harness.llm.types import Call
from harness.session.events import CallFinished
from harness.testing import ScriptedModel, reply
from harness.tools import Parameters
from harness.tools.host import HostTool, ToolError


class Question(Parameters):
    topic: str


class Lookup(HostTool[Question]):
    name, description, parameters = "Lookup", "Looks a topic up.", Question

    def __init__(self):
        self.waiting, self.cleaned_up = asyncio.Event(), False

    async def run(self, arguments):
        match arguments.topic:
            case "refused":
                raise ToolError("No such topic.")
            case "faulty":
                raise KeyError("the-secret-key")
            case "long":
                return "first" + "€" * 100_000 + "last"
            case "endless":
                self.waiting.set()
                try:
                    await asyncio.Event().wait()
                finally:
                    self.cleaned_up = True
        return f"All about {arguments.topic}."


@pytest.fixture
async def box():
    async with Sandbox.open(engine="host") as box:
        yield box


def session(box, tool, topics, ends):
    def on_event(event):
        if isinstance(event, CallFinished):
            ends[event.call_id] = (event.content[0].text, event.is_error)

    calls = [Call(id=topic, name="Lookup", arguments=f'{{"topic": "{topic}"}}') for topic in topics]
    model = ScriptedModel([reply(*calls), "Done."])
    return Agent(model, sandbox=box, workspace=False, tools=[tool], run_as="nobody", on_event=on_event)


async def test_the_model_gets_answers_and_errors_but_no_exceptions_message(box):
    ends = {}
    outcome = await session(box, Lookup(), ["owls", "refused", "faulty", "long"], ends).run("Go")

    assert outcome.status == "finished"
    assert ends["owls"] == ("All about owls.", False)
    assert ends["refused"] == ("No such topic.", True)
    assert ends["faulty"] == ("Failed: the tool Lookup raised KeyError. It may have run in part.", True)
    head, gap, tail = ends["long"][0].splitlines()
    assert (head[:6], gap, tail[-5:]) == ("first€", "[... 284,009 bytes omitted ...]", "€last")


async def test_a_stop_cancels_the_function(box):
    tool, ends = Lookup(), {}
    agent = session(box, tool, ["endless"], ends)
    running = asyncio.create_task(agent.run("Go"))
    await tool.waiting.wait()
    await agent.stop()

    assert (await running).status == "stopped"
    assert tool.cleaned_up
    assert ends["endless"][0].startswith("Cancelled. It may have run")
