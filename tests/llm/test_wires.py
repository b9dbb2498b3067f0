"""Each wire, through its real SDK, against its strict server."""

import json

import anyio
import pytest

from harness.llm.adapter import Delta
from harness.llm.estimate import leaves
from harness.llm.types import Answer, Call, PictureContent, Request, Text, Thinking, Usage
from harness.testing import bash, reply
from tests.llm.histories import BASH, answer, ask, extends, png, user


async def test_a_turn_streams_and_goes_back_as_it_came(serve, wire):
    calls = bash("echo é🙂"), bash("ls", wait=0)
    server, adapter = await serve(wire, [reply(Thinking(text="Two things."), "On it 🙂", *calls), "Done."])
    deltas, prompt = [], user("Go")
    first = await ask(adapter, prompt, progress=deltas.append)
    assert deltas == [
        *(Delta("thinking", text) for text in ("Two", " things.")),
        *(Delta("text", text) for text in ("On", " it", " 🙂")),
    ]
    assert (first.stop, first.message.model, first.cost) == ("finished", server.model, None)

    results = user(answer(calls[0], "é🙂"), answer(calls[1], "a b"), "Also this.")
    second = await ask(adapter, prompt, first.message, results)
    assert second.message.text == "Done."
    sent = server.requests[1]
    assert (sent.system, sent.tools, sent.messages[2]) == ("Be brief.", (BASH,), results)
    assert [part.text for part in sent.messages[1].parts[:2]] == ["Two things.", "On it 🙂"]
    assert [(c.id, json.loads(c.arguments)) for c in sent.messages[1].calls] == [
        (c.id, json.loads(c.arguments)) for c in calls
    ]
    assert extends(sent, server.requests[0])
    assert second.usage.cache_read_tokens == first.usage.input_tokens > 0


async def test_pictures_reach_the_model_after_all_the_results(serve, wire):
    server, adapter = await serve(wire, [reply(bash("a"), bash("b")), "Red."])
    said = (await ask(adapter)).message
    await ask(adapter, user("Hi"), said, user(answer(said.calls[0], png()), answer(said.calls[1], "b")))
    results = server.requests[1].messages[-1]
    assert [part.call_id for part in results.parts[:2]] == [call.id for call in said.calls]
    assert [part for part in leaves([results]) if isinstance(part, PictureContent)] == [png()]


async def test_a_text_only_model_is_told_that_a_picture_was_left_out(serve, wire):
    server, adapter = await serve(wire, ["Ok."], {"name": "gpt-oss-20b", "sees_images": False})
    assert not adapter.info.sees_images
    await ask(adapter, user(png()))
    assert "left out" in server.requests[0].messages[0].parts[0].text


async def test_only_the_call_that_the_limit_cut_is_marked(serve, wire):
    cut = Call(id="cut", name="Bash", arguments='{"command": "rm -rf /tmp/bu')
    _, adapter = await serve(wire, [reply(bash("ls"), cut, stop="length")])
    response = await ask(adapter)
    assert response.stop == "length"
    assert [call.cut_off for call in response.message.calls] == [False, True]


async def test_half_a_character_can_be_stored_and_does_not_become_another_command(serve, wire):
    call = Call(id="a", name="Bash", arguments='{"command": "rm \ud83d"}')
    _, adapter = await serve(wire, [reply("odd \ud83d", call)])
    response = await ask(adapter)
    assert response.message.text == "odd \ufffd"
    assert response.message.calls[0].arguments == r'{"command": "rm \ud83d"}'
    assert type(response).model_validate_json(response.model_dump_json()) == response


async def test_thinking_goes_back_only_to_the_model_that_wrote_it(serve, wire):
    _, writer = await serve(wire, [reply(Thinking(text="Hm."), Thinking(text=""), "Hello.")], {"name": "one"})
    server, other = await serve(wire, ["Yes."], {"name": "two"})
    said = (await ask(writer)).message
    await ask(other, user("Hi"), said, user("Again"))
    assert [part.kind for part in server.requests[0].messages[1].parts] == ["text"]


async def test_a_reply_still_goes_back_once_a_reset_has_dropped_its_thinking(serve, wire):
    server, adapter = await serve(wire, [reply(Thinking(text="Hm."), "Look.", bash("ls")), "Yes."])
    said = (await ask(adapter)).message
    bare = said.model_copy(update={"parts": said.parts[1:]})
    await ask(adapter, user("A summary."), bare, user(answer(said.calls[0], "a")))
    assert isinstance(server.requests[1].messages[2].parts[0], Answer)


@pytest.mark.parametrize(
    ("wire", "name", "dollars"),
    [
        # Per million tokens: fresh, read from the cache, written to it, and output.
        ("anthropic", "claude-haiku-4-5", (1000 * 1 + 6000 * 0.1 + 3000 * 1.25 + 500 * 5) / 1e6),
        ("openai", "gpt-5", (4000 * 1.25 + 6000 * 0.125 + 500 * 10) / 1e6),
        ("openai-chat", "gpt-5", (4000 * 1.25 + 6000 * 0.125 + 500 * 10) / 1e6),
    ],
)
async def test_cached_tokens_are_counted_once_and_at_their_own_price(serve, wire, name, dollars):
    usage = Usage(input_tokens=10_000, cache_read_tokens=6000, cache_write_tokens=3000, output_tokens=500)
    _, adapter = await serve(wire, [reply("Hi.", usage=usage)], {"name": name})
    response = await ask(adapter)
    assert (response.usage, response.cost) == (usage, pytest.approx(dollars))
    assert adapter.info.priced
    assert adapter.info.context_window >= 200_000
    assert adapter.info.prices.cost(usage) == pytest.approx(dollars)


async def test_a_reply_with_no_usage_has_an_unknown_cost_and_is_not_free(serve):
    _, adapter = await serve("openai-chat", [reply("Hi.", usage=Usage())], {"name": "gpt-5"})
    assert (await ask(adapter)).cost is None


async def test_effort_and_the_output_limit_are_sent(serve, wire):
    server, adapter = await serve(wire, ["Hi."], effort="high", max_output_tokens=77)
    await ask(adapter)
    expected = {
        "anthropic": {
            "output_config": {"effort": "high"},
            "thinking": {"type": "adaptive", "display": "summarized"},
            "max_tokens": 77,
        },
        "openai": {"reasoning": {"effort": "high"}, "max_output_tokens": 77, "prompt_cache_key": "session"},
        "openai-chat": {"reasoning_effort": "high", "max_tokens": 77},
    }[wire]
    assert {name: server.last_body[name] for name in expected} == expected


async def test_a_request_may_have_no_system_prompt_and_no_tools(serve, wire):
    _, adapter = await serve(wire, ["Hi."])
    assert (await adapter.complete(Request(" ", (), (user("Hi"),)), lambda _: None)).message.text == "Hi."


async def test_cancelling_hangs_up_and_the_adapter_goes_on(serve, wire):
    hung_up = anyio.Event()

    async def script(request):
        if len(server.requests) == 1:
            try:
                scope.cancel()
                await anyio.sleep_forever()
            finally:
                hung_up.set()
        return "Here."

    server, adapter = await serve(wire, script)
    with anyio.CancelScope() as scope:
        await ask(adapter)
    with anyio.fail_after(10):
        await hung_up.wait()
    assert (await ask(adapter)).message.text == "Here."
    assert server.abandoned == 1


async def test_a_proxy_in_the_environment_does_not_divert_loopback(serve, wire, monkeypatch):
    proxy, _ = await serve(wire, [])
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.port}")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    _, adapter = await serve(wire, ["Direct."])
    assert (await ask(adapter)).message.text == "Direct."


async def test_responses_keeps_the_phase_of_a_message(serve):
    server, adapter = await serve("openai", ["First.", "Second."])
    await ask(adapter, user("Hi"), (await ask(adapter)).message, user("More"))
    assert server.requests[1].messages[1].parts == (Text(text="First.", replay={"phase": "final_answer"}),)


async def test_chat_echoes_the_extra_content_of_a_call(serve):
    call = Call(id="a", name="Bash", arguments="{}", replay={"extra_content": {"google": {"signature": "s"}}})
    server, adapter = await serve("openai-chat", [call, "Done."])
    await ask(adapter, user("Hi"), (await ask(adapter)).message, user(answer(call, "ok")))
    assert server.requests[1].messages[1].calls == (call,)


async def test_anthropic_marks_the_system_prompt_and_the_ends_of_this_request_and_the_last(serve):
    server, adapter = await serve("anthropic", lambda _: "Yes.")
    history = [user("0")]
    for turn in range(3):
        history += [(await ask(adapter, *history)).message, user(str(turn))]
    body = server.last_body
    assert "cache_control" in body["system"][0]
    assert ["cache_control" in m["content"][-1] for m in body["messages"]] == [
        False,
        False,
        True,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("stable", "marked"), [((4,), [2, 8, 10]), ((4, 7), [2, 5, 10]), ((0, 99), [8, 10]), ((12,), [8, 10])]
)
async def test_anthropic_marks_stable_prefixes_where_they_end_once_messages_are_merged(serve, stable, marked):
    server, adapter = await serve("anthropic", lambda _: "Yes.")
    said = (await ask(adapter)).message
    history = (user("These two"), user("are merged."), *[said, user("Go on.")] * 5)
    await adapter.complete(Request("Be brief.", (), history, "key", stable), lambda _: None)
    sent = server.last_body["messages"]
    assert [index for index, m in enumerate(sent) if "cache_control" in m["content"][-1]] == marked


async def test_anthropic_pays_for_no_cache_of_a_request_that_is_never_extended(serve):
    server, adapter = await serve("anthropic", ["A summary."])
    await adapter.complete(Request("Summarise.", (), (user("A long history."),)), lambda _: None)
    assert "cache_control" not in json.dumps(server.last_body["messages"])
