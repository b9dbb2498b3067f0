"""Attempts that fail are paid for too. `tests/simulation/test_long_sessions.py` has the property test."""

import asyncio

import pytest

from harness import Agent, Sessions
from harness.agent import live
from harness.context.builder import Draft, StandardBuilder
from harness.llm.adapter import BilledAttempt, Retry
from harness.llm.errors import ModelError
from harness.llm.types import Request, Usage
from harness.testing import ScriptedModel, bash

BROKE_OFF = BilledAttempt(Usage(input_tokens=1000, output_tokens=50), 0.1)


async def test_retries_stop_at_the_cap(box, events):
    model = ScriptedModel(lambda request: BROKE_OFF, cost=0.1)
    outcome = await Agent(model, sandbox=box, max_cost=1, on_event=events).run("Go.")

    assert (outcome.status, len(model.requests)) == ("out_of_budget", 10)
    assert (outcome.spent.turns, outcome.spent.output_tokens) == (0, 500)
    assert outcome.cost == pytest.approx(1)
    assert (len(events.of("billed")), len(events.of("retrying"))) == (10, 9)


async def test_what_a_failed_run_paid_is_stored_and_counts_after_a_resume(box):
    model = ScriptedModel([BROKE_OFF, bash("true"), BROKE_OFF, ModelError("Down."), "Done."], cost=0.01)
    failed = await Agent(model, sandbox=box).run("Go.")
    resumed = await Agent(model, sandbox=box, session=failed.session, resume=True).run()

    assert (failed.status, failed.cost, resumed.cost) == ("failed", pytest.approx(0.21), pytest.approx(0.22))
    async with Sessions() as sessions:
        assert (await sessions.store.info(failed.session)).summary.cost == resumed.cost
        paid = [
            e.cost for e in await sessions.events(failed.session) if e.type in ("billed", "model_replied")
        ]
    assert paid == [0.1, 0.01, 0.1, 0.01]


class AlwaysSummarising(StandardBuilder):
    def review(self, context, model):
        return ["cost"]

    def draft(self, context, model, cause, attempt):
        return Draft(tuple(context.messages), (), Request("Summarise.", (), tuple(context.messages)))


async def test_a_request_that_waits_to_retry_is_not_sent_again_once_a_summary_has_reached_the_cap(box):
    waiting, summarised = asyncio.Event(), asyncio.Event()

    class Model(ScriptedModel):
        async def complete(self, request, progress):
            if request.tools:
                progress(Retry("Overloaded.", 1))
                waiting.set()
                await summarised.wait()
                self.requests.append(request)
                return await super().complete(request, progress)
            await waiting.wait()
            summary = await super().complete(request, progress)
            summarised.set()
            return summary

    model = Model(lambda request: "Said.", cost=1)
    outcome = await Agent(model, sandbox=box, builder=AlwaysSummarising(), max_cost=1).run("Go.")

    assert (outcome.status, outcome.cost) == ("out_of_budget", 1)
    assert [request.system for request in model.requests] == ["Summarise."]


async def test_asking_again_after_a_restart_does_not_renew_the_budget(project, monkeypatch):
    work = live.LiveSession._work

    async def work_and_then_lose_the_sandbox(self, box, allowance):
        outcome = await work(self, box, allowance)
        await box.destroy()
        return outcome

    monkeypatch.setattr(live.LiveSession, "_work", work_and_then_lose_the_sandbox)
    steps = iter([bash("true"), bash("true"), "Done."])
    model = ScriptedModel(lambda _: next(steps, bash("true")), cost=0.25)
    outcome = await Agent(model, workspace=project, check="true", max_cost=1, keep=False).run("Go.")

    assert (outcome.status, outcome.cost) == ("out_of_budget", 1)
