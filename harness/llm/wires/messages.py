"""Anthropic's Messages."""

import json
import re
from collections.abc import Iterator

from harness.llm.adapter import Delta
from harness.llm.endpoint import ANTHROPIC
from harness.llm.transcript import Transcript
from harness.llm.types import Answer, Call, Message, Picture, Request, Text, Thinking, Usage
from harness.llm.wires.wire import Block, Draft, Json, Stop, Wire, base64, dump, splice

_STOPS: dict[str, Stop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}
_OUTPUT_TOKENS = 32_000
_BEFORE_ADAPTIVE_THINKING = r"claude-(3|\w+-4-([015]\b|2025))"


class MessagesWire(Wire):
    vendor = ANTHROPIC
    path = "/v1/messages"
    efforts = ("low", "medium", "high", "xhigh", "max")

    def encode(self, message: Message) -> bytes:
        return dump(_message(message))

    def body(self, request: Request, transcript: Transcript) -> bytes:
        options = self.options
        # This wire demands a limit, and some servers count all of it against the window.
        room = max(options.context_window // 4, 1) if options.context_window else _OUTPUT_TOKENS
        fields: Json = {
            "model": options.model,
            "stream": True,
            "max_tokens": options.max_output_tokens or min(room, _OUTPUT_TOKENS),
            "tools": [
                {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
                for tool in request.tools
            ]
            or None,
        }
        if request.system.strip():
            fields["system"] = _marked([{"type": "text", "text": request.system}])
        if options.effort:
            fields["output_config"] = {"effort": options.effort}
            if not re.search(_BEFORE_ADAPTIVE_THINKING, options.model):
                fields["thinking"] = {"type": "adaptive", "display": "summarized"}
        # The last message is marked to write the cache. The end of the last request is marked to read it,
        # since the provider looks only twenty blocks back from a mark, and a turn can add more.
        for index in (-1, -3):
            if len(transcript.messages) >= -index:
                spelled = _message(transcript.messages[index])
                transcript.encoded[index] = dump({**spelled, "content": _marked(spelled["content"])})
        return splice(fields, "messages", transcript.encoded)

    def read(self, event: Json, draft: Draft) -> Iterator[Delta]:
        match event:
            case {"type": "message_start", "message": {"usage": dict(usage)}}:
                _count(usage, draft)
            case {"type": "content_block_start", "index": index, "content_block": start}:
                if block := _begin(start):
                    draft.blocks[index] = block
                    if block.kind != "call":
                        yield Delta(block.kind, "".join(block.pieces))
            case {"type": "content_block_delta", "index": index, "delta": delta} if index in draft.blocks:
                yield from _extend(draft.blocks[index], delta)
            case {"type": "message_delta", "delta": delta}:
                _count(event.get("usage") or {}, draft)
                if reason := delta.get("stop_reason"):
                    draft.stop = _STOPS.get(reason, "finished")


def _begin(start: Json) -> Block | None:
    match start["type"]:
        case "text":
            return Block("text", [start.get("text") or ""])
        case "thinking":
            return Block(
                "thinking", [start.get("thinking") or ""], replay={"signature": start.get("signature") or ""}
            )
        case "redacted_thinking":
            return Block("thinking", replay={"data": start["data"]})
        case "tool_use":
            whole = [dump(start["input"]).decode()] if start.get("input") else []
            return Block("call", whole, id=start.get("id") or "", name=start.get("name") or "")
    return None


def _extend(block: Block, delta: Json) -> Iterator[Delta]:
    match delta:
        case {"text": str(text)} | {"thinking": str(text)} | {"partial_json": str(text)}:
            block.pieces.append(text)
            if block.kind != "call":
                yield Delta(block.kind, text)
        case {"signature": str(signature)}:
            block.replay["signature"] = signature


def _count(usage: Json, draft: Draft) -> None:
    counts = draft.counts
    counts.update((name, count) for name, count in usage.items() if isinstance(count, int))
    read, written = counts.get("cache_read_input_tokens", 0), counts.get("cache_creation_input_tokens", 0)
    draft.usage = Usage(
        # Here `input_tokens` is only what the cache had no part in.
        input_tokens=counts.get("input_tokens", 0) + read + written,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=counts.get("output_tokens", 0),
    )


def _message(message: Message) -> Json:
    return {"role": message.role, "content": [block for part in message.parts if (block := _block(part))]}


def _block(part: Text | Picture | Answer | Thinking | Call) -> Json | None:
    match part:
        case Text():
            return {"type": "text", "text": part.text}
        case Picture():
            source = {"type": "base64", "media_type": part.media_type, "data": base64(part)}
            return {"type": "image", "source": source}
        case Answer():
            # An error's content may only be text.
            failed = part.is_error and all(isinstance(piece, Text) for piece in part.content)
            content = [_block(piece) for piece in part.content]
            return {
                "type": "tool_result",
                "tool_use_id": part.call_id,
                "content": content,
                "is_error": failed,
            }
        case Call():
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.arguments)}
        case Thinking(replay={"signature": signature}):
            return {"type": "thinking", "thinking": part.text, "signature": signature}
        case Thinking(replay={"data": data}):
            return {"type": "redacted_thinking", "data": data}
    return None


def _marked(blocks: list[Json]) -> list[Json]:
    return [*blocks[:-1], {**blocks[-1], "cache_control": {"type": "ephemeral"}}]
