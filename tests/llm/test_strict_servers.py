"""The servers do refuse: each of their rules is broken here, by editing a request that was valid."""

import json
import re

import httpx2
import pytest

from harness.llm.types import Thinking
from harness.testing import bash, reply
from harness.testing.servers import ChatServer
from tests.llm.histories import answer, ask, png, user

MARK = {"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}


def put(path, value):
    def edit(body):
        *steps, last = [int(step) if step.isdigit() else step for step in path.split(".")]
        for step in steps:
            body = body[step]
        if value is None:
            del body[last]
        else:
            body[last] = value(body[last]) if callable(value) else value

    return edit


BREACHES = {
    "anthropic": [
        (put("messages.2", None), "no tool results"),
        (put("messages.2.content.0.tool_use_id", "other"), "followed by tool results"),
        (put("messages.2.content", lambda blocks: blocks[::-1]), "must come first"),
        (put("messages.1.content.2.id", "a.b"), "pattern"),
        (put("messages.1.content.1.text", " "), "non-whitespace"),
        (put("messages.1.content.2.input", []), "must be an object"),
        (put("messages.0.content.0.text", "Edited"), "signature"),
        (put("system", "Edited"), "signature"),
        (put("messages.2.content", lambda blocks: [*blocks, MARK, MARK]), "maximum of 4"),
        (put("messages.2.content", lambda blocks: blocks + blocks[0]["content"] * 100), "too many images"),
        (put("messages.2.content.0.content.0.source.media_type", "image/gif"), "not of the type"),
        (put("messages.2.content.0.content.0.source.data", "A" * 5_300_000), "exceeds the maximum"),
        (put("messages.2.content.1.text", lambda _: "a" * 32_000_000), "maximum size"),
        (put("messages.2.content.1.text", "\ud83d"), "malformed"),
        (put("messages", lambda m: [*m, {"role": "assistant", "content": "So"}]), "prefill"),
    ],
    "openai": [
        (put("store", True), "store"),
        (put("tools.0.strict", None), "strict"),
        (put("input.4", None), "followed by tool results"),
        (put("input.1", None), "required reasoning item"),
        (put("input", lambda items: items[:2] + items[5:]), "required following item"),
        (put("input.1.encrypted_content", None), "not persisted"),
        (put("instructions", "Edited"), "encrypted content"),
        (put("input.2.type", None), "malformed"),
        (put("input.3.call_id", ""), "call_id"),
        (put("input.3.arguments", '{"a'), "malformed"),
    ],
    "openai-chat": [
        (put("messages.3", None), "followed by tool results"),
        (put("messages", lambda m: [*m[:3], m[4], m[3]]), "must come first"),
        (put("messages", lambda m: [*m, m[4]]), "alternate"),
        (put("messages", lambda m: [*m[:3], {**m[3], "content": m[4]["content"]}]), "only the user role"),
        (put("messages.2.tool_calls.0.id", "x" * 41), "tool call id"),
        (put("messages.2.tool_calls", lambda calls: calls * 2), "unique"),
        (put("messages.2.tool_calls.0.function.name", "a b"), "pattern"),
        (put("messages.2", {"role": "assistant", "content": ""}), "is required"),
        (put("tools", []), "empty"),
    ],
}


async def test_each_rule_is_enforced(serve, wire):
    call = bash("ls")
    server, adapter = await serve(wire, lambda _: reply(Thinking(text="Hm."), "Look.", call))
    await ask(adapter, user("Hi"), (await ask(adapter)).message, user(answer(call, png()), "And?"))
    valid = json.dumps(server.last_body)
    async with httpx2.AsyncClient(trust_env=False) as client:
        url = f"http://127.0.0.1:{server.port}{server.path}"
        assert (await client.post(url, content=valid)).status_code == 200
        for edit, complaint in BREACHES[wire]:
            edit(body := json.loads(valid))
            assert (await client.post(url, content=json.dumps(body))).is_client_error, complaint
            assert re.search(complaint, server.refusals.pop())


def test_chat_serves_a_plain_client_that_does_not_stream():
    from openai import OpenAI

    with (
        ChatServer([reply("Look.", bash("ls"))]) as server,
        OpenAI(base_url=server.url, api_key="none", http_client=httpx2.Client(trust_env=False)) as client,
    ):
        completion = client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Hi"}])
    [choice] = completion.choices
    assert (choice.message.content, choice.finish_reason) == ("Look.", "tool_calls")
    assert choice.message.tool_calls[0].function.arguments == '{"command": "ls"}'


def test_a_script_that_fails_fails_the_test():
    with pytest.raises(ZeroDivisionError), ChatServer(lambda _: 1 / 0) as server:
        httpx2.post(
            f"{server.url}/chat/completions",
            json={"model": "m", "messages": [{"role": "user", "content": "Hi"}]},
            trust_env=False,
        )
