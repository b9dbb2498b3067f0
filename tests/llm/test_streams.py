"""What real providers and gateways stream beyond the documented format is read, and goes back as it came."""

from dataclasses import replace

import pytest

from harness.llm.adapter import BilledAttempt
from harness.llm.errors import ModelError
from harness.llm.types import Response, Usage
from harness.testing.servers.http import HttpResponse
from tests.llm.histories import answer, ask, user
from tests.llm.tapes import (
    HELLO,
    USAGE,
    chat,
    chat_call,
    chunk,
    line,
    message_events,
    refusal,
    response_events,
    stream,
)


async def sent_back(play, wire, response, *, to=None):
    """The reply, and what the next request holds of it after it has been stored."""
    tape, adapter = await play(f"{wire}:m", response)
    said = Response.model_validate_json((await ask(adapter)).model_dump_json()).message
    if to:
        tape, adapter = await play(f"{wire}:{to}", response)
    await ask(adapter, user("Hi"), said, user(*[answer(call, "ok") for call in said.calls] or ["More"]))
    body = tape.bodies[-1]
    return said, body["input"][1:-1] if wire == "openai" else body["messages"][-2]


async def test_done_and_unnamed_events_are_read_on_every_wire(play, wire):
    _, adapter = await play(f"{wire}:m", replace(HELLO[wire], chunks=[*HELLO[wire].chunks, line("[DONE]")]))
    assert (await ask(adapter)).message.text == "Hello."


@pytest.mark.parametrize("media_type", ["text/plain", "application/json"])
async def test_a_stream_under_another_media_type_is_read(play, wire, media_type):
    _, adapter = await play(f"{wire}:m", replace(HELLO[wire], headers={"content-type": media_type}))
    assert (await ask(adapter)).message.text == "Hello."


@pytest.mark.parametrize("ending", [{"drop": True}, {"filler": b": open\n\n"}], ids=["dropped", "left open"])
async def test_a_whole_reply_is_kept_however_the_connection_ends(play, wire, ending):
    _, adapter = await play(f"{wire}:m", replace(HELLO[wire], **ending), retries=0, idle_timeout=0.5)
    assert (await ask(adapter)).message.text == "Hello."


async def test_an_error_in_a_body_with_status_200_gets_its_cure(play, wire):
    _, adapter = await play(f"{wire}:m", replace(refusal("No credit.", code=402), status=200))
    with pytest.raises(ModelError, match=r"No credit\. Check the account"):
        await ask(adapter)


async def test_usage_and_done_stand_for_a_missing_finish_reason(play):
    said = chunk({"content": "Hi"})
    tape, adapter = await play(
        "openai-chat:m", stream(said, "[DONE]"), stream(said, USAGE), stream(said, USAGE, "[DONE]")
    )
    assert ((await ask(adapter)).stop, len(tape.bodies)) == ("finished", 3)


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({"total_tokens": 109_000}, {"output_tokens": 74_000}),
        ({"total_tokens": 47_000, "completion_tokens_details": {"reasoning_tokens": 9000}}, {}),
        ({"cached_tokens": 7}, {"cache_read_tokens": 7}),
        ({"prompt_cache_hit_tokens": 7, "prompt_tokens_details": None}, {"cache_read_tokens": 7}),
        ({"cache_creation_input_tokens": 7}, {"cache_write_tokens": 7}),
        ({"cached_tokens": 40_000}, {"input_tokens": 75_000, "cache_read_tokens": 40_000}),
    ],
)
async def test_every_reported_token_is_counted_once(play, fields, counts):
    usage = {"prompt_tokens": 35_000, "completion_tokens": 12_000, **fields}
    _, adapter = await play("openai-chat:m", stream({**chunk({"content": "Hi"}, "stop"), "usage": usage}))
    assert (await ask(adapter)).usage == Usage(**{"input_tokens": 35_000, "output_tokens": 12_000, **counts})


async def test_thinking_left_out_of_the_output_is_counted_on_responses(play):
    usage = {"input_tokens": 35, "output_tokens": 12, "total_tokens": 109}
    _, adapter = await play("openai:m", stream({"type": "response.completed", "response": {"usage": usage}}))
    assert (await ask(adapter)).usage.output_tokens == 74


def details(*entries):
    return {"reasoning_details": [{"format": "v1", "index": 0, **entry} for entry in entries]}


def prose(text, **fields):
    return {"type": "reasoning.text", "text": text, **fields}


def sealed(data):
    return {"type": "reasoning.encrypted", "data": data}


ATTACHED = {
    "signed pieces": (
        [details(prose("Ha")), details(prose("Ha", signature="")), details(prose(None, signature="s"))],
        details(prose("HaHa", signature="s")),
    ),
    "two signed blocks with one index": (
        [details(prose("A", signature="s")), details(prose("B")), details(prose("", signature="t"))],
        details(prose("A", signature="s"), prose("B", signature="t")),
    ),
    "sealed blocks with one index": (
        [{"reasoning": "A", **details(prose("A"))}, details(sealed("x")), details(sealed("y"))],
        {"reasoning": "A", **details(prose("A"), sealed("x"), sealed("y"))},
    ),
    "empty reasoning": ([{"reasoning_content": ""}], {"reasoning_content": ""}),
    "no reasoning": ([{"reasoning_content": None, "reasoning_details": []}], {}),
    "one empty name": (
        [{"reasoning_content": "", "reasoning": "A"}, {"reasoning_content": ""}],
        {"reasoning": "A"},
    ),
    "fields of the future": (
        [{"musing": "a", "seal": {"kind": "k"}}, {"musing": "b", "seal": {"kind": "k", "n": 1}}],
        {"musing": "ab", "seal": {"kind": "k", "n": 1}},
    ),
    "blank fields": ([{"name": "", "function_call": {"name": "", "arguments": ""}}], {}),
    "labels of the stream": ([{"channel": "analysis", "token_id": 7}], {}),
}


@pytest.mark.parametrize("late", [False, True], ids=["before the call", "after the call"])
@pytest.mark.parametrize(("deltas", "fields"), ATTACHED.values(), ids=ATTACHED)
async def test_what_is_attached_to_a_chat_message_goes_back(play, deltas, fields, late):
    response = chat(chat_call(), *deltas) if late else chat(*deltas, chat_call())
    _, sent = await sent_back(play, "openai-chat", response)
    del sent["tool_calls"]
    assert sent == {"role": "assistant", "content": None, **fields}


async def test_a_chat_call_goes_back_whole_to_its_model_and_plain_to_another(play):
    function = {"name": "Bash", "arguments": "{}"}
    call = {"id": "functions.Bash:0", "type": "function", "function": {**function, "seal": "s"}, "mark": [1]}
    response = chat(details(sealed("x")), {"tool_calls": [{"index": 0, **call}]})
    assert (await sent_back(play, "openai-chat", response))[1]["tool_calls"] == [call]
    plain = {"id": "call_1", "type": "function", "function": function}
    _, sent = await sent_back(play, "openai-chat", response, to="other")
    assert sent == {"role": "assistant", "content": None, "tool_calls": [plain]}


async def test_content_as_a_list_of_parts_is_read_and_goes_back_as_one(play):
    def thought(text):
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}], "closed": True}

    text = {"type": "text", "text": "Four"}
    response = chat({"content": [thought("Add")]}, {"content": [thought(" up."), text]}, {"content": "."})
    said, sent = await sent_back(play, "openai-chat", response)
    assert [(part.kind, part.text) for part in said.parts] == [("thinking", "Add up."), ("text", "Four.")]
    assert sent["content"] == [thought("Add up."), {**text, "text": "Four."}]


async def test_unknown_blocks_and_fields_go_back_on_messages(play):
    search = {"type": "server_tool_use", "id": "s", "name": "search", "input": {}}
    thinking = {"type": "thinking", "thinking": "Hm.", "seal": "x"}
    call = {"type": "tool_use", "id": "a.b", "name": "Bash", "input": {}, "caller": {"type": "direct"}}
    blocks = (
        [thinking, {"signature": "s"}],
        [search, {"partial_json": '{"q":'}, {"partial_json": "1}"}],
        [call],
    )
    said, sent = await sent_back(play, "anthropic", stream(*message_events(*blocks)))
    assert sent["content"] == [{**thinking, "signature": "s"}, {**search, "input": {"q": 1}}, call]
    assert [part.text for part in said.parts[:2]] == ["Hm.", ""]


async def test_unknown_items_and_fields_go_back_on_responses_in_their_order(play):
    reasoning = {"type": "reasoning", "id": "r", "summary": [], "encrypted_content": "x", "format": "v1"}
    search = {"type": "web_search_call", "id": "w", "status": "completed"}
    call = {"type": "function_call", "call_id": "a:0", "name": "Bash", "arguments": "{}", "namespace": "n"}
    events = response_events({**reasoning, "status": "completed"}, search, call, order=(2, 1, 0))
    assert (await sent_back(play, "openai", stream(*events)))[1] == [reasoning, search, call]


@pytest.mark.parametrize("blocks", [[], [[{"type": "text", "text": "Well"}]]], ids=["at once", "midway"])
async def test_a_refusal_gives_its_reason_and_is_billed(play, blocks):
    stop = {
        "stop_reason": "refusal",
        "stop_details": {"category": "cyber", "explanation": "No\x1b exploits."},
    }
    tape, adapter = await play("anthropic:m", stream(*message_events(*blocks, stop=stop)))
    seen = []
    with pytest.raises(ModelError, match=r"declined to answer \(cyber: No exploits"):
        await ask(adapter, progress=seen.append)
    assert (seen[-1], len(tape.bodies)) == (BilledAttempt(Usage(input_tokens=10, output_tokens=2)), 1)


@pytest.mark.parametrize(
    "failure",
    [
        line({"type": "error", "error": {"code": "cyber_policy", "message": "Blocked."}}),
        b'event: error\ndata: {"code": "content_filter", "message": "Blocked."}\n\n',
    ],
)
async def test_a_policy_block_in_mid_stream_is_not_retried(play, wire, failure):
    tape, adapter = await play(f"{wire}:m", HttpResponse(200, [failure], HELLO[wire].headers))
    with pytest.raises(ModelError, match=r"Blocked\. Reword") as raised:
        await ask(adapter)
    assert (type(raised.value), len(tape.bodies)) == (ModelError, 1)


@pytest.mark.parametrize("noise", [b"\xef\xbb\xbf", b"event: ping\ndata: 10:00\n\n", b"data: null\n\n"])
async def test_noise_before_the_first_event_loses_nothing(play, wire, noise):
    _, adapter = await play(f"{wire}:m", replace(HELLO[wire], chunks=[noise, *HELLO[wire].chunks]), retries=0)
    response = await ask(adapter)
    assert (response.message.text, response.usage.input_tokens) == ("Hello.", 10)


@pytest.mark.parametrize("ending", [{"drop": True}, {"filler": b": open\n\n"}], ids=["dropped", "left open"])
async def test_done_ends_a_reply_that_has_no_usage(play, ending):
    done = stream(chunk({"content": "Hello."}, "stop"), "[DONE]", **ending)
    _, adapter = await play("openai-chat:m", done, retries=0, idle_timeout=0.5)
    assert (await ask(adapter)).message.text == "Hello."


def chat_usage(*usages):
    return "openai-chat", [chunk({}, "stop"), *({"usage": usage} for usage in usages)]


def messages_usage(**last):
    start = {"type": "message_start", "message": {"usage": {"input_tokens": 10}}}
    return "anthropic", [
        start,
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last},
    ]


@pytest.mark.parametrize(
    ("wire", "events"),
    [
        chat_usage(USAGE["usage"], {"prompt_tokens": 0, "completion_tokens": 0}),
        chat_usage({**USAGE["usage"], "prompt_tokens_details": {"cached_tokens": -1}}),
        chat_usage({"prompt_tokens": 10, "completion_tokens_details": {"reasoning_tokens": 2}}),
        ("openai-chat", [{"choices": [{"finish_reason": "stop", "usage": USAGE["usage"]}]}]),
        messages_usage(input_tokens=0, output_tokens=2),
        messages_usage(input_tokens=-1, cache_read_input_tokens=-1, output_tokens=2),
    ],
)
async def test_usage_is_found_in_any_place_and_no_blank_count_hides_it(play, wire, events):
    _, adapter = await play(f"{wire}:gpt-5", stream(*events))
    response = await ask(adapter)
    assert response.usage == Usage(input_tokens=10, output_tokens=2)
    assert response.cost > 0


async def test_a_reply_is_not_taken_for_empty_or_finished_when_it_is_neither(play):
    usage = {"usage": {"input_tokens": 10, "output_tokens": 5000}}
    lost = stream({"type": "response.output_text.delta", "delta": "Hi"}, *response_events())
    _, adapter = await play("openai:m", lost, stream({"type": "response.incomplete", "response": usage}))
    assert (await ask(adapter)).stop == "length"
