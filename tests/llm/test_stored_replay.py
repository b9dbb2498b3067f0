"""Replay data as release 0.1.0 stored it builds the request that it built then."""

from harness.llm.types import AssistantMessage
from tests.llm.histories import answer, ask, user
from tests.llm.tapes import HELLO

CALL = {"kind": "call", "id": "a", "name": "Bash", "arguments": "{}"}
STORED = {
    "anthropic": [
        {"kind": "thinking", "text": "Hm.", "replay": {"signature": "s"}},
        {"kind": "thinking", "text": "", "replay": {"data": "d"}},
        CALL,
    ],
    "openai": [
        {"kind": "thinking", "text": "", "replay": {"summary": [], "id": "rs", "encrypted_content": "e"}},
        {**CALL, "replay": {"id": "fc"}},
    ],
    "openai-chat": [
        {"kind": "thinking", "text": "Hm.", "replay": {"field": "reasoning"}},
        {**CALL, "replay": {"extra_content": {"google": "s"}}},
    ],
}
SENT = {
    "anthropic": [
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                {"type": "redacted_thinking", "data": "d"},
                {"type": "tool_use", "id": "a", "name": "Bash", "input": {}},
            ],
        }
    ],
    "openai": [
        {"type": "reasoning", "summary": [], "id": "rs", "encrypted_content": "e"},
        {"type": "function_call", "call_id": "a", "name": "Bash", "arguments": "{}", "id": "fc"},
    ],
    "openai-chat": [
        {
            "role": "assistant",
            "content": None,
            "reasoning": "Hm.",
            "tool_calls": [
                {
                    "id": "a",
                    "type": "function",
                    "function": {"name": "Bash", "arguments": "{}"},
                    "extra_content": {"google": "s"},
                }
            ],
        }
    ],
}


async def test_stored_replay_data_builds_the_same_request(play, wire):
    said = AssistantMessage.model_validate({"parts": STORED[wire], "model": f"{wire}:m"})
    tape, adapter = await play(f"{wire}:m", HELLO[wire])
    await ask(adapter, user("Hi"), said, user(answer(said.calls[0], "ok")))
    items = tape.bodies[0].get("input") or tape.bodies[0]["messages"]
    assert items[-1 - len(SENT[wire]) : -1] == SENT[wire]
