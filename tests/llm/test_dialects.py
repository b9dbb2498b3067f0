"""A request is written as its server wants it: by the model's name, or after the server's first refusal."""

import json
import re

import anyio
import pytest

from harness.llm.errors import ContextOverflowError, HistoryRefusedError
from harness.llm.types import AssistantMessage, Call, Thinking
from tests.llm.histories import answer, ask, user
from tests.llm.tapes import HELLO, refusal


def history(model, id="toolu_01:A", thinking=None):
    call = Call(id=id, name="Bash", arguments="{}")
    parts = (Thinking(text="Hm.", replay=thinking), call)
    return user("Go"), AssistantMessage(parts=parts, model=model), user(answer(call, "ok"), "One.", "Two.")


def limit(body):
    return body.get("max_tokens") or body.get("max_output_tokens")


@pytest.mark.parametrize(
    ("name", "id"),
    [("mistral-large", "c00000001"), ("moonshotai/Kimi-K2", "functions.Bash:0"), ("other", "call_1")],
)
async def test_another_models_id_is_sent_in_the_style_of_this_one(play, name, id):
    tape, adapter = await play(f"openai-chat:{name}", HELLO["openai-chat"])
    await ask(adapter, *history("anthropic:m"))
    _, _, said, result, _ = tape.bodies[0]["messages"]
    assert said["tool_calls"][0]["id"] == result["tool_call_id"] == id


DEMANDS = {
    "Tool call id was x but must be a-z, A-Z, 0-9, with a length of 9.": lambda m: re.fullmatch(
        r"[a-z0-9]{9}", m[2]["tool_calls"][0]["id"]
    ),
    "Invalid 'messages[2].tool_calls[0].id': string too long.": lambda m: m[3]["tool_call_id"] == "call_1",
    "Unexpected role 'user' after role 'tool'": lambda m: m[4]["role"] == "assistant",
    "messages[4].content must be a string": lambda m: m[4]["content"] == "One.\n\nTwo.",
    "The `reasoning_content` in the thinking mode must be passed back": lambda m: "reasoning_content" in m[2],
    "Function call is missing a thought_signature": lambda m: "extra_content" in m[2]["tool_calls"][0],
    "'messages.2' : property 'seal' is unsupported": lambda m: "seal" not in m[2] and "reasoning" in m[2],
    "Extra inputs are not permitted: messages[2].reasoning": lambda m: (
        "reasoning" not in m[2] and "seal" in m[2]
    ),
}


@pytest.mark.parametrize(("complaint", "met"), DEMANDS.items())
async def test_a_demand_is_met_at_once_and_remembered(play, complaint, met):
    def server(body):
        return HELLO["openai-chat"] if met(body["messages"]) else refusal(complaint)

    tape, adapter = await play("openai-chat:m", server, retries=0)
    messages = history("openai-chat:m", thinking={"field": "reasoning", "seal": "s"})
    for _ in range(2):
        await ask(adapter, *messages)
    assert len(tape.bodies) == 3


async def test_a_refusal_that_its_correction_does_not_end_is_raised(play):
    tape, adapter = await play("openai-chat:m", refusal("Function call is missing a thought_signature"))
    with pytest.raises(HistoryRefusedError):
        await ask(adapter, *history("openai-chat:m"))
    assert len(tape.bodies) == 2


async def test_sessions_that_are_refused_together_all_get_through(play):
    def server(body):
        if "max_tokens" in body:
            return refusal("'max_tokens' is not supported. Use 'max_completion_tokens' instead.")
        return (
            refusal("Unknown parameter: stream_options") if "stream_options" in body else HELLO["openai-chat"]
        )

    tape, adapter = await play("openai-chat:m", server, retries=0, max_output_tokens=77)
    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(ask, adapter)
    assert (
        sum(body.get("max_completion_tokens") == 77 and "stream_options" not in body for body in tape.bodies)
        == 5
    )


@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("claude-opus-5", 128_000),
        ("claude-sonnet-4-6", 128_000),
        ("anthropic/claude-opus-4.7", 128_000),
        ("us.anthropic.claude-haiku-4-5-20251001-v1:0", 64_000),
        ("claude-sonnet-4@20250514", 64_000),
        ("claude-opus-4-1", 32_000),
        ("claude-opus-4-20250514", 32_000),
        ("claude-3-5-haiku-latest", 8192),
        ("qwen3", 32_000),
    ],
)
async def test_the_output_limit_on_messages_is_the_models_own(play, name, tokens):
    tape, adapter = await play(f"anthropic:{name}", HELLO["anthropic"], effort="max")
    await ask(adapter)
    assert limit(tape.bodies[0]) == tokens


@pytest.mark.parametrize(
    "complaint",
    [
        "max_tokens: 32000 > 2048, which is the maximum allowed number of output tokens for m",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 2048]",
        "'max_tokens' is too large: 32000. The maximum context length is 8192 tokens (32000 > 8192 - 9).",
        "max_tokens=32000 cannot be greater than max_model_len=max_total_tokens=8192.",
        "The maximum context length is 8192 tokens, not 32009 (9 in messages, 32000 in the completion)",
        "input length and `max_tokens` exceed context limit: 9 + 32000 > 8192",
    ],
)
async def test_an_output_limit_that_is_too_high_is_lowered_and_the_history_kept(play, wire, complaint):
    tape, adapter = await play(
        f"{wire}:m", refusal(complaint), HELLO[wire], max_output_tokens=32_000, retries=0
    )
    await ask(adapter)
    first, second = map(json.dumps, tape.bodies)
    assert second == first.replace("32000", "2048")


async def test_a_request_too_large_even_with_a_lower_limit_is_an_overflow(play):
    tape, adapter = await play(
        "anthropic:m", refusal("max_tokens too large. The maximum context length is 8192")
    )
    with pytest.raises(ContextOverflowError) as raised:
        await ask(adapter)
    assert (raised.value.window, list(map(limit, tape.bodies))) == (8192, [32_000, 2048])
