"""Every attempt that is paid for is reported once, and retries last as long as suits their cost."""

import asyncio
from dataclasses import replace

import pytest

from harness.llm.adapter import BilledAttempt, Delta, Retry
from harness.llm.errors import ContextOverflowError, ModelError
from harness.llm.failures import AttemptError
from harness.llm.retries import RetryCounter, RetryPolicy
from harness.llm.types import Thinking, Usage
from harness.testing import bash, reply
from harness.testing.servers import CutStream, HttpFault, StalledStream, StreamFault
from harness.testing.servers.http import HttpResponse
from tests.llm.histories import ask, user
from tests.llm.tapes import HELLO, USAGE, chunk, line, refusal, stream

JSON = {"content-type": "application/json"}
PRICED = {"name": "gpt-5"}
LONG = reply(Thinking(text="a" * 400), "b" * 400, bash("c" * 385))
PROMPT = user("p" * 4000)


class CapReachedError(Exception):
    pass


def kinds(events):
    return [type(event) for event in events if not isinstance(event, Delta)]


@pytest.mark.parametrize("fault", [CutStream(LONG), CutStream(LONG, drop=True), StreamFault(LONG)])
async def test_a_broken_stream_is_billed_by_what_was_seen(serve, wire, fault):
    usage = Usage(input_tokens=7, output_tokens=3)
    _, adapter = await serve(wire, [HttpFault(529), fault, reply("Whole.", usage=usage)], PRICED)
    seen = []
    response = await ask(adapter, PROMPT, progress=seen.append)
    assert kinds(seen) == [Retry, BilledAttempt, Retry]
    [billed] = (event for event in seen if isinstance(event, BilledAttempt))
    assert 1000 < billed.usage.input_tokens < 1100
    assert 300 <= billed.usage.output_tokens < 310
    cost = adapter.info.prices.cost
    assert (billed.cost, response.cost) == pytest.approx((cost(billed.usage), cost(usage)))


@pytest.mark.parametrize(("stop", "error"), [("refusal", ModelError), ("length", ContextOverflowError)])
async def test_a_reply_that_is_raised_is_billed_as_reported(serve, wire, stop, error):
    usage = Usage(input_tokens=9000, cache_read_tokens=8000, output_tokens=5)
    _, adapter = await serve(wire, [reply(stop=stop, usage=usage)])
    seen = []
    with pytest.raises(error):
        await ask(adapter, progress=seen.append)
    assert seen == [BilledAttempt(usage)]


@pytest.mark.parametrize(
    ("wire", "event"),
    [
        ("openai-chat", {**USAGE, "error": {"code": 502}}),
        ("openai-chat", {**USAGE, **chunk({}, "error")}),
        ("openai-chat", {**USAGE, **chunk({}, "stop"), "error": {"code": 502}}),
        (
            "openai",
            {"type": "response.failed", "response": {"usage": {"input_tokens": 10, "output_tokens": 2}}},
        ),
    ],
)
async def test_usage_that_comes_with_an_error_is_billed(play, wire, event):
    _, adapter = await play(f"{wire}:m", stream({"error": "Busy."}), stream(event), HELLO[wire])
    seen = []
    await ask(adapter, progress=seen.append)
    assert kinds(seen) == [Retry, BilledAttempt, Retry]
    assert seen[1] == BilledAttempt(Usage(input_tokens=10, output_tokens=2))


async def test_a_cancelled_attempt_is_billed_and_stays_cancelled(serve, wire):
    _, adapter = await serve(wire, [StalledStream(reply("Half"))])
    seen = []

    def progress(event):
        seen.append(event)
        if isinstance(event, BilledAttempt):
            raise CapReachedError
        request.cancel()

    request = asyncio.create_task(ask(adapter, PROMPT, progress=progress))
    with pytest.raises(asyncio.CancelledError):
        await request
    assert kinds(seen) == [BilledAttempt]
    assert seen[-1].usage.input_tokens > 1000


@pytest.mark.parametrize("kind", [BilledAttempt, Retry])
async def test_an_exception_from_progress_ends_the_retries(serve, wire, kind):
    def progress(event):
        if isinstance(event, kind):
            raise CapReachedError

    server, adapter = await serve(wire, lambda _: CutStream(LONG))
    with pytest.raises(CapReachedError):
        await ask(adapter, progress=progress)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("wire", "filler"),
    [
        ("anthropic", line({"type": "ping"})),
        ("openai", line({"type": "keepalive", "sequence_number": 1})),
        ("openai", line({"type": "response.in_progress"})),
        ("openai-chat", line(chunk({"role": "assistant", "content": ""}))),
        ("openai-chat", b": OPENROUTER PROCESSING\n\n"),
    ],
)
async def test_a_stream_of_keep_alives_ends_and_is_billed(play, wire, filler):
    _, adapter = await play(
        f"{wire}:m", replace(HELLO[wire], chunks=[], filler=filler), idle_timeout=0.05, retries=1
    )
    seen = []
    with pytest.raises(ModelError, match=r"sent nothing for 0\.1 s"):
        await ask(adapter, progress=seen.append)
    assert kinds(seen) == [BilledAttempt, Retry, BilledAttempt]


async def test_each_real_event_puts_off_the_deadline(play):
    slow = stream(filler=line(chunk({"content": "a"})))
    _, adapter = await play("openai-chat:m", slow, idle_timeout=0.5, retries=0)
    seen = []

    def progress(event):
        seen.append(event)
        if len(seen) == 70:  # They come 10 ms or more apart.
            raise CapReachedError

    with pytest.raises(CapReachedError):
        await ask(adapter, progress=progress)
    assert set(seen[:70]) == {Delta("text", "a")}


@pytest.mark.parametrize(
    ("response", "attempts"),
    [
        (refusal("Overloaded", 529), 65),
        (stream(chunk({"content": "Half"})), 9),
        (refusal("Bad call.", code="tool_use_failed"), 4),
        (stream(drop=True), 4),
        (HELLO["anthropic"], 4),
        (refusal("KeyError", 500), 9),
    ],
    ids=["outage", "broken reply", "bad reply", "never a word", "another wire", "only ever 500"],
)
async def test_the_dearer_a_failure_the_fewer_its_retries(play, response, attempts):
    tape, adapter = await play("openai-chat:m", response)
    with pytest.raises(ModelError, match=f"Gave up after {attempts} attempts"):
        await ask(adapter)
    assert len(tape.bodies) == attempts


@pytest.mark.parametrize("fault", [stream(drop=True), refusal("Oops", 500)], ids=["hangs up", "500"])
async def test_a_server_that_worked_and_now_fails_is_waited_for(play, fault):
    hello = HELLO["openai-chat"]
    _, adapter = await play("openai-chat:m", hello, *[fault] * 12, hello)
    assert await ask(adapter) == await ask(adapter)


async def test_a_500_for_one_request_while_others_succeed_is_no_outage(play):
    def respond(body):
        return refusal("Oops", 500) if "poison" in str(body) else HELLO["openai-chat"]

    async def keep_asking():
        while True:
            await ask(adapter)

    tape, adapter = await play("openai-chat:m", respond, backoff=0.0002)
    await ask(adapter)
    others = asyncio.create_task(keep_asking())
    with pytest.raises(ModelError, match="Gave up"):
        await ask(adapter, user("poison"))
    others.cancel()
    await asyncio.gather(others, return_exceptions=True)
    assert sum("poison" in str(body) for body in tape.bodies) < 64


@pytest.mark.parametrize("garbled", [stream("{oops"), HttpResponse(200, [b"{}"], JSON)])
async def test_a_reply_that_cannot_be_read_is_billed(play, wire, garbled):
    _, adapter = await play(f"{wire}:m", garbled, HELLO[wire])
    seen = []
    await ask(adapter, progress=seen.append)
    assert kinds(seen) == [BilledAttempt, Retry]


def test_stalls_are_waited_out_for_an_hour():
    retries, deadlines = RetryCounter(RetryPolicy(None, 0.5, 600)), []
    for _ in range(2):
        deadlines.append(retries.idle_timeout)
        retries.delay_after(AttemptError(""), "stall", "")
    assert [*deadlines, retries.idle_timeout] == [600, 1200, 1800]
    with pytest.raises(ModelError):
        retries.delay_after(AttemptError(""), "stall", "")


@pytest.mark.parametrize("retry_after", [None, 0, 1])
@pytest.mark.parametrize("status", [429, 529])
def test_an_outage_is_waited_out_for_an_hour(status, retry_after):
    retries, failure = RetryCounter(RetryPolicy(None, 0.5, 600)), AttemptError("", status, "", retry_after)
    waits = [retries.delay_after(failure, "outage", "") for _ in range(64)]
    assert sum(waits) > 3600
    assert max(waits) <= 75
