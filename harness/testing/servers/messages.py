"""A test server for Anthropic's Messages API."""

import json
from collections.abc import Iterator

from harness.llm.estimate import leaves
from harness.llm.types import Answer, AssistantPart, Call, Content, Request, Text, Thinking, UserPart
from harness.testing.model import stream_pieces
from harness.testing.servers.faults import HttpFault
from harness.testing.servers.rules import Json, Prefix, picture, require, require_name, sign
from harness.testing.servers.server import ModelServer, ScriptedTurn, halves

_ERRORS = {
    400: "invalid_request_error",
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class MessagesServer(ModelServer):
    """A `ModelServer` that enforces Anthropic's rules for Messages requests."""

    wire = "anthropic"
    path = "/v1/messages"
    overflow_message = "prompt is too long: {size} tokens > {window} maximum"
    schema_field = "input_schema"
    most_bytes = 32_000_000
    most_pictures = 100

    @property
    def url(self) -> str:
        return super().url.removesuffix("/v1")

    def head(self, body: Json) -> tuple[str, list[Json], list[Json]]:
        require(body["max_tokens"] > 0, "max_tokens: must be positive")
        system = "".join(_text(block).text for block in _blocks(body.get("system", [])))
        return system, body.get("tools", []), body["messages"]

    def user_parts(self, items: list[Json]) -> Iterator[UserPart]:
        for block in _merged(items, "user"):
            if block["type"] != "tool_result":
                yield _content(block)
                continue
            content = tuple(map(_content, _blocks(block.get("content", []))))
            failed = block.get("is_error", False)
            if failed:
                only_text = content and all(isinstance(part, Text) for part in content)
                require(only_text, "messages: a tool_result with is_error must have text, and only text")
            yield Answer(call_id=block["tool_use_id"], content=content, is_error=failed)

    def assistant_parts(self, items: list[Json], digest: str) -> Iterator[AssistantPart]:
        for block in (blocks := list(_merged(items, "assistant"))):
            match block["type"]:
                case "thinking" | "redacted_thinking":
                    text, signature = block.get("thinking", ""), block.get("signature") or block.get("data")
                    require(
                        signature == sign(digest, text), "messages: Invalid `signature` in `thinking` block"
                    )
                    require("cache_control" not in block, "messages: a thinking block cannot be marked")
                    yield Thinking(text=text)
                case "tool_use":
                    require(isinstance(block["input"], dict), "messages: tool_use.input must be an object")
                    id = self.call_id(block["id"], "messages: tool_use.id", "[a-zA-Z0-9_-]{1,256}")
                    name = require_name(block["name"], "messages: tool_use.name", 200)
                    yield Call(id=id, name=name, arguments=json.dumps(block["input"]))
                case _:
                    yield _text(block)
        require("thinking" not in blocks[-1]["type"], "messages: the final block cannot be `thinking`")

    def check(self, body: Json, request: Request, prefix: Prefix) -> None:
        super().check(body, request, prefix)
        require(request.messages[0].role == "user", "messages: the first must have the user role")
        require(request.messages[-1].role == "user", "messages: this model does not support prefill")
        ids = [part.id for part in leaves(request.messages) if isinstance(part, Call)]
        require(len(set(ids)) == len(ids), "messages: tool_use ids must be unique")
        require(_marks(body) <= 4, "A maximum of 4 blocks with cache_control may be provided.")
        side = 2000 if len(prefix.pictures) > 20 else 8000
        fits = all(max(image.width, image.height) <= side for image in prefix.pictures)
        require(fits, f"messages: image dimensions exceed {side} pixels")

    def caches(self, body: Json) -> bool:
        return "cache_control" in body or "cache_control" in _blocks(body["messages"][-1]["content"])[-1]

    def events(self, turn: ScriptedTurn) -> Iterator[Json]:
        usage = turn.usage
        counts = {
            "input_tokens": usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens,
            "cache_read_input_tokens": usage.cache_read_tokens,
            "cache_creation_input_tokens": usage.cache_write_tokens,
            "output_tokens": 1,
        }
        message = {"id": f"msg_{turn.digest[:24]}", "type": "message", "role": "assistant", "content": []}
        yield {"type": "message_start", "message": {**message, "model": turn.body["model"], "usage": counts}}
        yield {"type": "ping"}
        for index, part in enumerate(turn.message.parts):
            start, *deltas = _part_events(part, turn.digest)
            yield {"type": "content_block_start", "index": index, "content_block": start}
            yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
            yield {"type": "content_block_stop", "index": index}

    def ending(self, turn: ScriptedTurn) -> Iterator[Json | str]:
        usual = "tool_use" if turn.message.calls else "end_turn"
        reason = {"finished": usual, "length": "max_tokens", "refusal": "refusal"}[turn.stop]
        usage = {"input_tokens": None, "output_tokens": turn.usage.output_tokens}
        yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
        yield {"type": "message_stop"}

    def error(self, fault: HttpFault) -> Json:
        return {
            "type": "error",
            "error": {"type": _ERRORS.get(fault.status, "api_error"), "message": fault.message},
        }


def _blocks(content: str | list[Json]) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _merged(items: list[Json], role: str) -> Iterator[Json]:
    for item in items:
        require(item["role"] == role, f"messages: unexpected role {item['role']!r}")
        require(item["content"], "messages: all messages must have non-empty content")
        yield from _blocks(item["content"])


def _text(block: Json) -> Text:
    require(block["type"] == "text", f"messages: a {block['type']} block cannot come here")
    require(block["text"].strip(), "messages: text content blocks must contain non-whitespace text")
    return Text(text=block["text"])


def _content(block: Json) -> Content:
    if block["type"] == "image":
        return picture(block["source"]["media_type"], block["source"]["data"], 5 * 1024 * 1024)
    return _text(block)


def _marks(body: Json) -> int:
    blocks = [block for message in body["messages"] for block in _blocks(message["content"])]
    inner = [piece for block in blocks for piece in _blocks(block.get("content", []))]
    places = (body, *body.get("tools", ()), *_blocks(body.get("system", [])), *blocks, *inner)
    return sum("cache_control" in place for place in places)


def _part_events(part: AssistantPart, digest: str) -> Iterator[Json]:
    """A block's start, and then its deltas. Thinking with no text is sent as redacted."""
    match part:
        case Text():
            yield {"type": "text", "text": ""}
            yield from ({"type": "text_delta", "text": piece} for piece in stream_pieces(part.text))
        case Thinking(text=""):
            yield {"type": "redacted_thinking", "data": sign(digest, "")}
        case Thinking():
            yield {"type": "thinking", "thinking": "", "signature": ""}
            yield from ({"type": "thinking_delta", "thinking": piece} for piece in stream_pieces(part.text))
            yield {"type": "signature_delta", "signature": sign(digest, part.text)}
        case Call():
            yield {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
            yield from ({"type": "input_json_delta", "partial_json": half} for half in halves(part.arguments))
