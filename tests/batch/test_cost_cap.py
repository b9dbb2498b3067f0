"""Over any sequence of faults, a batch passes its cap by at most the responses in flight."""

import random
from dataclasses import replace

import anyio
import pytest

from harness import SandboxSpec
from harness.batch.models import AdapterPool, CostAccount, MeteredModel
from harness.llm import open_adapter
from harness.llm.adapter import BilledAttempt
from harness.llm.errors import ModelError
from harness.llm.gate import RateGate
from harness.llm.types import Thinking, Usage
from harness.testing import ScriptedModel, bash, reply
from harness.testing.servers import SERVERS, CutStream, HttpFault, StreamFault
from tests.batch.parts import latest, run, task
from tests.llm.histories import ask, user

PROMPT = user("p" * 8000)


async def spend(model, account):
    """Ask again and again, as a session and its retries do, until the account stops it."""

    async def stop():
        session.cancel()

    with anyio.CancelScope() as session:
        while True:
            try:
                await ask(MeteredModel(model, account, stop), PROMPT)
            except ModelError:
                continue


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("wire", SERVERS)
async def test_a_batch_passes_its_cap_by_at_most_the_responses_in_flight(wire, seed):
    chance = random.Random(f"{wire} {seed}")
    sessions, account, bill, late = chance.choice([1, 3, 8]), CostAccount(cap=0.1), [], []
    faulty = chance.choice([0.3, 0.9, 1])

    async def provider(_):
        if account.used_up:
            late.append(1)
        for _ in range(chance.randrange(20)):
            await anyio.lowlevel.checkpoint()
        tokens = chance.randrange(1, 1200)
        usage, text = Usage(input_tokens=2000, output_tokens=tokens), "word" * tokens
        said = reply(text, usage=usage)
        faults = [
            CutStream(said),
            CutStream(said, drop=True),
            StreamFault(said),
            reply(usage=usage),
            reply(stop="refusal", usage=usage),
            reply(Thinking(text=text), stop="length", usage=usage),
            HttpFault(529),
            HttpFault(429, retry_after=0.001),
        ]
        step = chance.choice(faults) if chance.random() < faulty else said
        if not isinstance(step, HttpFault):
            bill.append(model.info.prices.cost(usage))
        return step

    async with SERVERS[wire](provider, name="gpt-5") as server:
        model = open_adapter(server.model, base_url=server.url, backoff=0.0001)
        async with anyio.create_task_group() as tasks:
            for _ in range(sessions):
                tasks.start_soon(spend, model, account)
        await model.aclose()
    # The estimate of a broken stream's input counts the system prompt and the tools too.
    assert sum(bill) - 1e-9 <= account.spent <= sum(bill) * 1.1
    assert account.used_up
    assert len(late) < sessions
    assert sum(bill) < account.cap + sum(sorted(bill)[-sessions:])


async def test_a_request_that_waits_to_retry_is_given_up_when_another_reaches_the_cap():
    account, waiting = CostAccount(cap=1), anyio.Event()
    async with SERVERS["openai"](lambda _: HttpFault(529, retry_after=600)) as server:
        model = open_adapter(server.model, base_url=server.url)

        async def stop():
            tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(
                lambda: ask(MeteredModel(model, account, stop), progress=lambda _: waiting.set())
            )
            await waiting.wait()
            account.charge(1)
        await model.aclose()
    assert len(server.requests) == 1


async def test_a_request_that_waits_at_the_rate_gate_is_not_sent_once_the_cap_is_reached():
    account, gate = CostAccount(cap=1), RateGate()
    async with SERVERS["openai"](lambda _: "Hi") as server:
        model = open_adapter(server.model, base_url=server.url, gate=gate)
        await ask(model)
        async with anyio.create_task_group() as tasks, gate.place():
            gate.limited(0)  # Now one request at a time, and this block has the place.
            tasks.start_soon(spend, model, account)
            await anyio.wait_all_tasks_blocked()
            account.charge(1)
        await model.aclose()
    assert len(server.requests) == 1


@pytest.mark.parametrize("step", [BilledAttempt(Usage(), 0.25), reply("Hi", cost=0.25)])
async def test_no_attempt_follows_the_one_that_reaches_the_cap(step):
    model = ScriptedModel(lambda _: step)
    await spend(model, CostAccount(cap=1))
    assert len(model.requests) == 4


async def test_a_server_that_reports_no_usage_still_reaches_the_cap():
    async with SERVERS["openai-chat"](lambda _: reply("Hi", usage=Usage()), name="gpt-5") as server:
        model = open_adapter(server.model, base_url=server.url)
        await spend(model, CostAccount(cap=model.info.prices.input * 7000))
        await model.aclose()
    assert len(server.requests) == 4


async def test_tasks_with_different_output_limits_do_not_share_an_adapter():
    models = AdapterPool()
    async with SERVERS["openai"](lambda _: "Hi") as server:
        for limit in (50, 70):
            await ask(models.of(task("t", "p", server.model, base_url=server.url, max_output_tokens=limit)))
            assert server.last_body["max_output_tokens"] == limit
        await models.aclose()


@pytest.mark.slow
@pytest.mark.parametrize("broken", [False, True], ids=["cut off", "broken off"])
async def test_replies_that_are_all_thinking_stop_a_batch_at_its_cap_in_this_run_and_the_next(
    results, broken
):
    usage = Usage(input_tokens=1000, output_tokens=40_000)  # A little over $0.40.
    said = reply(Thinking(text="word" * 40_000), stop="length", usage=usage)
    async with SERVERS["openai"](lambda _: CutStream(said) if broken else said, name="gpt-5") as server:
        model = open_adapter(server.model, base_url=server.url, backoff=0)
        tasks = [task(str(number), "Think.", model) for number in range(3)]
        for _ in range(2):
            assert await run(results, tasks, max_total_cost=1, parallel=1) == "out_of_budget"
            assert len(server.requests) == 3
        await model.aclose()


async def test_a_task_that_paid_before_its_first_reply_keeps_that_cost_when_it_is_tried_again(results):
    paid = BilledAttempt(Usage(), 0.25)
    steps = iter([paid, paid, paid, ModelError("Down.")])
    model = ScriptedModel(lambda _: next(steps, paid), cost=0.25)
    tasks = [replace(task("t", "Go.", model, max_cost=1), sandbox=SandboxSpec(engine="host"))]
    for _ in range(2):
        await run(results, tasks, retries=0)

    result = latest(results)["t"]
    assert (result.status, result.cost, len(model.requests)) == ("out_of_budget", 1, 5)


async def test_a_rerun_counts_the_priced_replies_of_a_session_that_had_one_with_no_usage(results):
    usage = Usage(input_tokens=1000, output_tokens=40_000)  # A little over $0.40.
    steps = iter([reply(bash("true"), usage=Usage())])
    paid = reply(bash("true"), usage=usage)
    async with SERVERS["openai-chat"](lambda _: next(steps, paid), name="gpt-5") as server:
        tasks = [
            replace(task("t", "Go.", server.model, base_url=server.url), sandbox=SandboxSpec(engine="host"))
        ]
        for _ in range(2):
            assert await run(results, tasks, max_total_cost=1) == "out_of_budget"
            assert len(server.requests) == 4
