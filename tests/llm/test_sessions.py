"""Whole sessions: the real Agent, a real sandbox and the real SDKs, against the strict servers."""

import asyncio
import logging
import random
import secrets
import signal
import sys
from io import BytesIO
from itertools import pairwise

import pytest
from PIL import Image

from harness import Agent, Sessions
from harness.llm.errors import ContextOverflowError, ModelAccessError
from harness.llm.estimate import leaves
from harness.llm.types import Answer, Call, PictureContent, Text, Thinking
from harness.testing import bash, call, reply
from harness.testing.servers import SERVERS, CutStream, HttpFault, StreamFault
from tests.llm.histories import extends, png

THOUGHT = Thinking(text="Let me see.")


@pytest.fixture
def tally(box):
    """A file for commands to append a line to, so that a test can tell which ran, and how often."""

    class Tally:
        path = f"/tmp/tally-{secrets.token_hex(4)}"

        def mark(self, word):
            return f"echo {word} >>{self.path}"

        async def words(self):
            return sorted((await box.run(f"cat {self.path}")).stdout.decode().split())

    return Tally()


def answers(request):
    return [part for message in request.messages for part in message.parts if isinstance(part, Answer)]


def text_of(request):
    return "\n".join(leaf.text for leaf in leaves(request.messages) if isinstance(leaf, Text))


def pictures_in(request):
    return [leaf for leaf in leaves(request.messages) if isinstance(leaf, PictureContent)]


async def resets(outcome):
    async with Sessions() as sessions:
        return [event for event in await sessions.events(outcome.session) if event.type == "context_changed"]


def resume(outcome, model, box):
    return Agent(model, sandbox=box, session=outcome.session, resume=True)


async def test_interrupted_among_three_calls_each_has_one_result_and_none_runs_twice(serve, wire, box, tally):
    begun = f"until grep -q slow {tally.path}; do sleep 0.01; done"
    calls = bash(tally.mark("quick")), bash(f"{tally.mark('slow')}; sleep 600"), bash(begun)
    server, model = await serve(wire, [reply(THOUGHT, *calls), "Resumed."])
    agent = Agent(model, sandbox=box)
    events = agent.events()
    run = asyncio.create_task(agent.run("Go"))
    ended = 0
    async for event in events:
        if (ended := ended + (event.type == "call_finished")) == 2:
            break
    run.cancel()
    await asyncio.wait([run])

    outcome = await resume(agent, model, box).run("Carry on")
    assert outcome.text == "Resumed."
    assert [answer.call_id for answer in answers(server.requests[1])] == [call.id for call in calls]
    assert await tally.words() == ["quick", "slow"]


KILLED_HOST = """
import asyncio, os, signal, sys
from harness import Agent, Sandbox

async def main(model, url, ticket):
    def die(event):
        if event.type == "call_finished":
            os.kill(os.getpid(), signal.SIGKILL)

    box = await Sandbox.attach(ticket)
    await Agent(model, base_url=url, sandbox=box, session="killed", on_event=die).run("Go")

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.slow
async def test_killed_among_three_calls_each_has_one_result_and_none_runs_twice(serve, wire, box, tally):
    held = f"until [ -e {tally.path}.go ]; do sleep 0.01; done"
    calls = [bash(f"{tally.mark(word)}; {held}; echo said-{word}") for word in "ab"] + [bash(tally.mark("c"))]
    server, _ = await serve(wire, lambda request: "Ok." if answers(request) else reply(THOUGHT, *calls))
    host = await asyncio.create_subprocess_exec(
        sys.executable, "-c", KILLED_HOST, server.model, server.url, box.ticket
    )
    assert await host.wait() == -signal.SIGKILL
    await box.run(f"touch {tally.path}.go")

    assert (await Agent(sandbox=box, session="killed", resume=True).run()).text == "Ok."
    last = server.requests[-1]
    assert [answer.call_id for answer in answers(last)] == [call.id for call in calls]
    assert [text_of(last).count(f"said-{word}\n") for word in "ab"] == [1, 1]
    assert await tally.words() == ["a", "b", "c"]


async def test_repeated_and_empty_ids_each_run_once(serve, wire, box, tally):
    def marking(id, word):
        return bash(f"{tally.mark(word)}; echo said-{word}").model_copy(update={"id": id})

    turns = [["same", "same"], ["same"], ["", ""], ["functions.Bash:0", "x" * 300]]
    words = iter("abcdefg")
    script = [reply(THOUGHT, *(marking(id, next(words)) for id in ids)) for ids in turns]
    server, model = await serve(wire, [*script, "Done."])
    assert (await Agent(model, sandbox=box).run("Go")).text == "Done."
    assert await tally.words() == list("abcdefg")
    sent = answers(server.requests[-1])
    assert len({answer.call_id for answer in sent}) == 7
    for answer, word in zip(sent, "abcdefg", strict=True):
        assert f"said-{word}" in answer.content[0].text


async def test_bad_calls_never_run_and_the_model_is_told_why(serve, wire, box, tally):
    def raw(arguments, name="Bash"):
        return Call(id=f"call_{secrets.token_hex(4)}", name=name, arguments=arguments)

    whole = f'{{"command": "{tally.mark("ran")}"}}'
    script = [
        reply(bash(tally.mark("whole")), raw(whole[:-4]), stop="length"),
        reply(raw(whole), stop="length"),
        reply(raw("null"), raw("[1]"), raw(whole, "No such.tool"), raw(whole.replace("ran", "\ud83d"))),
        "Done.",
    ]
    server, model = await serve(wire, script)
    assert (await Agent(model, sandbox=box).run("Go")).text == "Done."
    assert await tally.words() == ["whole"]
    told = [answer.content[0].text for answer in answers(server.requests[-1])[1:]]
    for text, cause in zip(told, ["cut", "cut", "object", "object", "Bash", "surrogate"], strict=True):
        assert cause in text


async def test_a_failing_provider_fails_the_run_and_resume_works_after_each(serve, wire, box, tally):
    half = reply(THOUGHT, "Half", bash(tally.mark("half")))
    faults = [
        CutStream(half),
        StreamFault(half),
        HttpFault(429, retry_after=0.001),
    ]
    script = [
        reply(THOUGHT, bash(tally.mark("first"))),
        *(f for f in faults for _ in range(4)),
        HttpFault(401),
    ]
    server, model = await serve(wire, [*script, "Done."], retries=3)
    outcome = await Agent(model, sandbox=box).run("Go")
    for attempt in range(1, len(faults) + 1):
        assert (outcome.status, len(server.requests)) == ("failed", 1 + 4 * attempt)
        assert "4 attempts" in outcome.reason
        outcome = await resume(outcome, model, box).run()
    assert isinstance(outcome.error, ModelAccessError)
    assert (await resume(outcome, model, box).run()).text == "Done."
    assert await tally.words() == ["first"]
    assert "Half" not in text_of(server.requests[-1])
    assert all(extends(later, earlier) for earlier, later in pairwise(server.requests))


async def test_a_session_moves_from_provider_to_provider_and_back(serve, box):
    await box.write_file(path := f"/tmp/{secrets.token_hex(4)}.png", png().data)
    outcome = None
    for turn, wire in enumerate([*SERVERS, *reversed(SERVERS)]):
        script = [
            reply(THOUGHT, " ", bash(f"echo turn-{turn}"), call("ViewImage", path=path)),
            reply(THOUGHT, "Ok."),
        ]
        server, _ = await serve(wire, script)
        options = {"session": outcome.session, "resume": True} if outcome else {}
        outcome = await Agent(server.model, base_url=server.url, sandbox=box, **options).run("Go on")
        assert outcome.status == "finished"
        assert all(f"turn-{earlier}" in text_of(server.requests[-1]) for earlier in range(turn + 1))
        assert len(pictures_in(server.requests[-1])) == turn + 1

    server, blind = await serve("openai-chat", ["Only words."], {"name": "gpt-oss-20b", "sees_images": False})
    assert (await resume(outcome, blind, box).run("And you?")).text == "Only words."
    assert "ViewImage" not in [tool.name for tool in server.requests[0].tools]


@pytest.mark.parametrize("known", [8000, None], ids=["window known", "window unknown"])
async def test_a_small_window_shrinks_and_goes_on(serve, wire, box, known):
    turns = iter([*(reply(THOUGHT, bash("seq 5000")) for _ in range(10)), "Done."])
    server, model = await serve(
        wire,
        lambda r: next(turns) if r.tools else "A summary.",
        {"context_window": 8000},
        context_window=known,
    )
    outcome = await Agent(model, sandbox=box).run("Count to five thousand")
    assert (outcome.status, outcome.text) == ("finished", "Done.")
    assert "Count to five thousand" in text_of(server.requests[-1])
    assert {change.action for reset in await resets(outcome) for change in reset.report} >= {"compacted"}


@pytest.mark.parametrize("known", [8000, None], ids=["window known", "window unknown"])
async def test_a_prompt_larger_than_the_window_stops_the_run_but_not_the_session(serve, wire, box, known):
    _, model = await serve(wire, lambda _: "Yes.", {"context_window": 8000}, context_window=known)
    outcome = await Agent(model, sandbox=box).run("word " * 10_000)
    assert outcome.status == "failed"
    assert isinstance(outcome.error, ContextOverflowError)
    assert "window" in outcome.reason
    assert (await resume(outcome, model, box).run("Never mind. Are you there?")).text == "Yes."


async def test_a_history_that_the_provider_refuses_is_sent_plainer(serve, wire, box):
    def script(request):
        if answers(request):
            return HttpFault(400, "messages.1: this tool call is not acceptable")
        return "Done." if "out-put" in text_of(request) else reply(THOUGHT, bash("echo out-'put'"))

    _, model = await serve(wire, script)
    assert (await Agent(model, sandbox=box).run("Go")).text == "Done."


async def test_a_model_that_refuses_pictures_goes_on_without_them(serve, wire, box):
    await box.write_file(path := f"/tmp/{secrets.token_hex(4)}.png", png().data)
    server, model = await serve(wire, [call("ViewImage", path=path), "Done."], {"sees_images": False})
    assert (await Agent(model, sandbox=box).run("Look")).text == "Done."
    assert [tool.name for tool in server.requests[-1].tools] == ["Bash", "Terminal"]


@pytest.mark.slow
async def test_wide_large_and_many_pictures_stay_within_the_limits(serve, wire, box):
    folder = f"/tmp/{secrets.token_hex(4)}"
    noise = BytesIO()
    Image.frombytes("RGB", (1000, 1000), random.Random(0).randbytes(3_000_000)).save(noise, "PNG")
    await box.run(f"mkdir {folder}")
    await box.write_file(f"{folder}/noise", noise.getvalue())
    await box.write_file(f"{folder}/wide", png(9000, 60).data)
    await box.write_file(f"{folder}/small", png().data)

    def view(name, count):
        return reply(THOUGHT, *(call("ViewImage", path=f"{folder}/{name}") for _ in range(count)))

    script = [view("wide", 1), view("noise", 12), *(view("small", 30) for _ in range(4)), "Done."]
    server, model = await serve(wire, script)
    assert (await Agent(model, sandbox=box).run("Look")).text == "Done."
    [wide] = pictures_in(server.requests[1])
    assert wide.width <= 2000
    assert "9000" in text_of(server.requests[1])
    assert pictures_in(server.requests[2])[-1].width > 500
    assert all(0 < len(pictures_in(request)) <= 100 for request in server.requests[1:])


@pytest.mark.slow
async def test_two_hundred_turns_change_no_earlier_block_between_resets(serve, wire, box):
    gate = f"/tmp/{secrets.token_hex(4)}"
    sent, turn, steered = [], 0, set()

    async def script(request):
        nonlocal turn
        if not request.tools:
            return "A summary."
        sent.append((len(seen), request))
        if turn % 17 == 5 and turn not in steered:
            steered.add(turn)
            await asyncio.shield(agent.send(f"Steer {turn}."))
            await asyncio.Event().wait()
        turn += 1
        if turn > 200:
            return "Done."
        if turn % 10 == 1:
            return reply(
                THOUGHT,
                bash(f"until [ -e {gate}{turn} ]; do sleep 0.01; done; echo late-$((0+{turn}))", wait=0),
            )
        return reply(THOUGHT, "Next.", bash(f"touch {gate}{turn - 3}; seq 60"))

    seen = []
    _, model = await serve(wire, script, {"context_window": 12_000}, context_window=12_000)
    agent = Agent(model, sandbox=box, on_event=lambda e: e.type == "context_changed" and seen.append(e))
    assert (await agent.run("Work")).text == "Done."

    assert 1 <= len(seen) <= 10
    for (resets_then, earlier), (resets_now, later) in pairwise(sent):
        assert resets_now > resets_then or extends(later, earlier)
    shown = "\n".join(text_of(request) for _, request in sent)
    assert all(f"late-{n}\n" in shown for n in range(1, 200, 10))
    assert all(f"Steer {n}." in shown for n in range(5, 200, 17))


async def test_a_key_reaches_no_store_log_event_or_sandbox(serve, wire, monkeypatch, farhand_home, caplog):
    key = f"key-{secrets.token_hex(12)}"
    monkeypatch.setenv(f"{wire.removesuffix('-chat').upper()}_API_KEY", key)
    caplog.set_level(logging.DEBUG)
    look = bash("env; cat /proc/*/environ /proc/*/cmdline | tr '\\0' '\\n'")
    script = [
        look,
        HttpFault(503, f"No upstream for {key}", retry_after=0),
        HttpFault(401, f"Revoked: {key}"),
    ]
    server, _ = await serve(wire, script, {"key": key})
    events = []
    outcome = await Agent(server.model, base_url=server.url, on_event=events.append, keep=False).run("Go")
    assert "Revoked: [key]" in outcome.reason
    assert "PATH=" in text_of(server.requests[1])
    assert key not in text_of(server.requests[1]) + repr(events) + caplog.text
    stored = b"".join(path.read_bytes() for path in farhand_home.rglob("*") if path.is_file())
    assert b"Revoked" in stored
    assert key.encode() not in stored
