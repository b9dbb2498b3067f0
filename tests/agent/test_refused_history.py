"""An edit that is meant to cure a refusal stays only if it does."""

import pytest

from harness import Agent
from harness.llm.errors import ContextOverflowError, HistoryRefusedError, ModelError, PicturesRefusedError
from harness.llm.types import PictureContent
from harness.testing import ScriptedModel, bash, call
from tests.agent.watching import answers, text_of
from tests.llm.histories import png

STEPS = ["one", "two", "three", "four"]


def after_four_steps(box, then, **options):
    """An agent whose model runs four commands, and from then on answers with `then(request)`."""
    steps = iter([bash(f"echo said-'{word}'; seq 300") for word in STEPS])
    model = ScriptedModel(
        lambda request: (next(steps, None) or then(request)) if request.tools else "A summary."
    )
    return Agent(model, sandbox=box, **options), model


def steps_in(request):
    return [word for word in STEPS if f"said-{word}" in text_of(*request.messages)]


@pytest.mark.parametrize("refusal", [HistoryRefusedError("No."), ContextOverflowError("Too long.")])
async def test_a_refusal_that_no_edit_cures_costs_no_step(box, events, refusal):
    answer = refusal
    agent, model = after_four_steps(box, lambda request: answer, on_event=events)
    for _ in range(2):
        assert (await agent.run("Go.")).status == "failed"
        assert events.of("context_changed")[-1].cause == "not_cured"
    whole = model.requests[4]

    answer = "Done."
    assert (await agent.run()).text == "Done."
    assert model.requests[-1].messages[: len(whole.messages)] == whole.messages


async def test_a_step_deleted_on_a_guess_comes_back_if_the_run_fails_for_another_reason(box):
    down = True

    def then(request):
        if not down:
            return "Done."
        return HistoryRefusedError("No.") if "four" in steps_in(request) else ModelError("Down.")

    agent, model = after_four_steps(box, then)
    assert (await agent.run("Go.")).reason == "Down."
    down = False
    await agent.run()

    assert (steps_in(model.requests[-1]), len(answers(model.requests[-1]))) == (STEPS, 4)


@pytest.mark.parametrize("poison", ["three", "four"])
async def test_only_the_step_that_is_refused_goes(box, poison):
    agent, model = after_four_steps(
        box, lambda request: HistoryRefusedError("No.") if poison in steps_in(request) else "Done."
    )

    assert (await agent.run("Go.")).text == "Done."
    assert steps_in(model.requests[-1]) == [word for word in STEPS if word != poison]


@pytest.mark.parametrize("poison", ["said-one", "said-'one'", "Go."], ids=["output", "call", "message"])
async def test_no_stored_item_makes_every_later_request_fail(box, poison):
    def then(request):
        return HistoryRefusedError("No.") if poison in repr(request.messages).replace("\\", "") else "Done."

    agent, model = after_four_steps(box, then)
    await agent.run("Go.")

    assert (await agent.run("Try again.")).text == "Done."
    assert "Try again." in text_of(*model.requests[-1].messages)


async def test_pictures_and_their_tool_come_back_if_leaving_them_out_did_not_help(box):
    await box.write_file("/tmp/refused.png", png().data)
    refusals = [PicturesRefusedError("No image.")] * 2
    model = ScriptedModel([call("ViewImage", path="/tmp/refused.png"), *refusals, "Done."])
    agent = Agent(model, sandbox=box)
    assert (await agent.run("Look.")).status == "failed"
    await agent.run()

    assert any(isinstance(part, PictureContent) for part in answers(model.requests[-1])[0].content)
    assert "ViewImage" in [tool.name for tool in model.requests[-1].tools]
