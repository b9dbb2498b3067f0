"""A test server for the Chat Completions API."""

from collections.abc import Iterator

from pydantic_core import from_json

from harness.llm.types import Answer, AssistantPart, Call, Content, Text, Thinking, UserPart
from harness.testing.model import stream_pieces
from harness.testing.servers.rules import Json, picture_at, require, require_name, usage_fields
from harness.testing.servers.server import ModelServer, ScriptedTurn, halves


class ChatServer(ModelServer):
    """A `ModelServer` that enforces OpenAI's rules for Chat Completions requests.

    It adds two rules of self-hosted servers: roles alternate, and arguments must parse.
    """

    wire = "openai-chat"
    path = "/v1/chat/completions"
    overflow_message = (
        "This model's maximum context length is {window} tokens, and your messages have {size}."
    )

    def head(self, body: Json) -> tuple[str, list[Json], list[Json]]:
        require(body.get("tools") != [], "tools: the array is empty")
        require(body.get("stream") or not body.get("stream_options"), "stream_options: only with stream")
        tools = [tool["function"] for tool in body.get("tools") or ()]
        messages = body["messages"]
        if messages[0]["role"] in ("system", "developer"):
            return _text(messages[0]["content"]), tools, messages[1:]
        return "", tools, messages

    def user_parts(self, items: list[Json]) -> Iterator[UserPart]:
        require(sum(item["role"] == "user" for item in items) <= 1, "messages: roles must alternate")
        for item in items:
            if item["role"] == "tool":
                yield Answer(call_id=item["tool_call_id"], content=(Text(text=_text(item["content"])),))
            else:
                require(item["role"] == "user", f"messages: the role {item['role']!r} cannot come here")
                require(item["content"], "messages: content is empty")
                yield from _content(item["content"])

    def assistant_parts(self, items: list[Json], digest: str) -> Iterator[AssistantPart]:
        item, *others = items
        require(not others, "messages: roles must alternate")
        require(item.get("tool_calls") != [], "messages: tool_calls is an empty array")
        require(item.get("content") or item.get("tool_calls"), "messages: content or tool_calls is required")
        if item.get("reasoning_content"):
            yield Thinking(text=item["reasoning_content"])
        if item.get("content"):
            yield Text(text=_text(item["content"]))
        for call in item.get("tool_calls") or ():
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            require(call["type"] == "function", "messages: invalid tool call type")
            self.call_id(call["id"], "messages: tool call id", ".{1,40}")
            require(isinstance(from_json(arguments), dict), "messages: tool call arguments must be an object")
            extra = {"extra_content": call["extra_content"]} if "extra_content" in call else None
            name = require_name(name, "messages: function.name", 64)
            yield Call(id=call["id"], name=name, arguments=arguments, replay=extra)

    def events(self, turn: ScriptedTurn) -> Iterator[Json]:
        yield _chunk(turn, {"role": "assistant", "content": ""})
        index = 0
        for part in turn.message.parts:
            if isinstance(part, Call):
                yield _chunk(turn, {"tool_calls": [{"index": index, **_call(part, "")}]})
                for half in halves(part.arguments):
                    yield _chunk(turn, {"tool_calls": [{"index": index, "function": {"arguments": half}}]})
                index += 1
            else:
                name = "content" if isinstance(part, Text) else "reasoning_content"
                yield from (_chunk(turn, {name: piece}) for piece in stream_pieces(part.text))

    def ending(self, turn: ScriptedTurn) -> Iterator[Json | str]:
        yield _chunk(turn, {}, _finish_reason(turn))
        if (turn.body.get("stream_options") or {}).get("include_usage"):
            yield {**_chunk(turn, {}), "choices": [], "usage": _usage(turn)}
        yield "[DONE]"

    def whole(self, turn: ScriptedTurn) -> Json:
        message: Json = {"role": "assistant", "content": turn.message.text or None}
        if turn.message.calls:
            message["tool_calls"] = [_call(call, call.arguments) for call in turn.message.calls]
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(turn)}
        return {**_chunk(turn, {}), "object": "chat.completion", "choices": [choice], "usage": _usage(turn)}


def _content(content: str | list[Json]) -> list[Content]:
    if isinstance(content, str):
        return [Text(text=content)]
    return [
        Text(text=p["text"]) if p["type"] == "text" else picture_at(p["image_url"]["url"]) for p in content
    ]


def _text(content: str | list[Json]) -> str:
    parts = _content(content)
    require(all(isinstance(part, Text) for part in parts), "messages: only the user role may have an image")
    return "".join(part.text for part in parts if isinstance(part, Text))


def _call(call: Call, arguments: str) -> Json:
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function, **(call.replay or {})}


def _chunk(turn: ScriptedTurn, delta: Json, finish_reason: str | None = None) -> Json:
    return {
        "id": f"chatcmpl-{turn.digest[:24]}",
        "object": "chat.completion.chunk",
        "created": 0,
        "model": turn.body["model"],
        "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
    }


def _finish_reason(turn: ScriptedTurn) -> str:
    usual = "tool_calls" if turn.message.calls else "stop"
    return {"finished": usual, "length": "length", "refusal": "content_filter"}[turn.stop]


def _usage(turn: ScriptedTurn) -> Json:
    return usage_fields(turn.usage, "prompt_tokens", "completion_tokens")
