"""The wire format of Anthropic's Messages API."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from harness.llm import quirks
from harness.llm.adapter import Delta
from harness.llm.dialect import output_share
from harness.llm.encoding import EncodedHistory
from harness.llm.types import (
    Answer,
    Call,
    Message,
    PictureContent,
    Request,
    StopReason,
    Text,
    Thinking,
    Usage,
)
from harness.llm.wires.attachments import Json, attachments, merge_pieces
from harness.llm.wires.wire import Block, PartialResponse, Wire, encode_json

_STOPS: dict[str, StopReason] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}
_MOST_MESSAGE_BREAKPOINTS = 3
"""A request may have four, and the system prompt takes one."""


class MessagesWire(Wire):
    """Encodes Messages requests, with prompt-cache breakpoints, and parses their streams."""

    path = "/v1/messages"
    efforts = ("low", "medium", "high", "xhigh", "max")

    def encode(self, message: Message) -> bytes:
        return encode_json(_message(message))

    def default_output_limit(self) -> int:
        model, window = self.model, self.info.context_window
        own = next(limit for name, limit in quirks.OUTPUT_LIMITS if re.search(name, model, re.IGNORECASE))
        return min(own, output_share(window)) if window else own

    def body(self, request: Request) -> bytes:
        history = self.histories.encode(request.messages)
        fields: Json = {
            "max_tokens": self.output_limit,
            "tools": [
                {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
                for tool in request.tools
            ]
            or None,
        }
        if request.system.strip():
            fields["system"] = _with_breakpoint([{"type": "text", "text": request.system}])
        if self.effort:
            fields["output_config"] = {"effort": self.effort}
            if not re.search(quirks.BEFORE_ADAPTIVE_THINKING, self.model, re.IGNORECASE):
                fields["thinking"] = {"type": "adaptive", "display": "summarized"}
        for index in _cache_breakpoints(request, history):
            message = _message(history.messages[index])
            history.encoded[index] = encode_json({**message, "content": _with_breakpoint(message["content"])})
        return self.build_body(fields, "messages", history.encoded)

    def read(self, event: Json, partial: PartialResponse) -> Iterator[Delta]:
        match event:
            case {"type": "message_start", "message": dict(message)}:
                _read_usage(message.get("usage") or {}, partial)
                # A reply that needs no streaming can come whole.
                for index, start in enumerate(message.get("content") or ()):
                    yield from _start_block(index, start, partial)
                _read_stop(message, partial)
            case {"type": "content_block_start", "index": index, "content_block": start}:
                yield from _start_block(index, start, partial)
            case {"type": "content_block_delta", "index": index, "delta": delta} if index in partial.blocks:
                yield from _extend_block(partial.blocks[index], delta, partial)
            case {"type": "content_block_stop", "index": index} if index in partial.blocks:
                _end_block(partial.blocks[index])
            case {"type": "message_delta", "delta": delta}:
                _read_usage(event.get("usage") or {}, partial)
                _read_stop(delta, partial)


def _cache_breakpoints(request: Request, history: EncodedHistory) -> list[int]:
    """The indexes of the messages to mark for the prompt cache.

    The provider writes the cache only at a mark, and finds an entry only within twenty blocks before one.
    In order of worth, the marks are:

    - The last message, for the next request to read.
    - The end of each stable prefix, which the request after a context reset reads.
    - The end of the previous request, since a turn can add more than twenty blocks. There are two stable
      prefixes only just after a reset, when this one is not in the cache anyway.
    """
    if not request.tools and not request.cache_key:
        return []  # Such a request, like a summary's, is never extended.
    last, lengths = len(history.messages) - 1, history.lengths
    stable = [lengths[count - 1] - 1 for count in request.stable_prefixes if 0 < count <= len(lengths)]
    wanted = dict.fromkeys(index for index in (last, *reversed(stable), last - 2) if index >= 0)
    return list(wanted)[:_MOST_MESSAGE_BREAKPOINTS]


def _start_block(index: int, start: Json, partial: PartialResponse) -> Iterator[Delta]:
    attached = [attachments(start, ("type", "text", "thinking", "id", "name", "input"))]
    match start["type"]:
        case "text":
            block = Block("text", [start.get("text") or ""], attached=attached)
        case "thinking":
            block = Block("thinking", [start.get("thinking") or ""], attached=[{"signature": ""}, *attached])
        case "redacted_thinking":
            block = Block("thinking", attached=attached)
        case "tool_use":
            whole = [encode_json(start["input"]).decode()] if start.get("input") else []
            block = Block("call", whole, start.get("id") or "", start.get("name") or "", attached=attached)
        case _:
            # Kept whole, as thinking with no text, which only this model is sent.
            block = Block("thinking", attached=[start], opaque=True)
    partial.blocks[index] = block
    text = partial.record_streamed("".join(block.pieces))
    if block.kind != "call":
        yield Delta(block.kind, text)


def _extend_block(block: Block, delta: Json, partial: PartialResponse) -> Iterator[Delta]:
    match delta:
        case {"text": str(text)} | {"thinking": str(text)} | {"partial_json": str(text)}:
            block.pieces.append(partial.record_streamed(text))
            if block.kind != "call" and not block.opaque:
                yield Delta(block.kind, text)
        case {"signature": str(signature)}:
            block.attached = [{**merge_pieces(block.attached), "signature": signature}]
        case _:
            block.attached.append(attachments(delta, ("type",)))


def _end_block(block: Block) -> None:
    if block.opaque and (streamed := "".join(block.pieces)):
        block.pieces = []
        with suppress(ValueError):
            block.attached.append({"input": json.loads(streamed)})


def _read_stop(fields: Json, partial: PartialResponse) -> None:
    if reason := fields.get("stop_reason"):
        partial.stop = _STOPS.get(reason, "finished")
        details = fields.get("stop_details") or {}
        partial.refusal = ": ".join(filter(None, (details.get("category"), details.get("explanation"))))


def _read_usage(usage: Json, partial: PartialResponse) -> None:
    counts = partial.counts
    counts.update((name, count) for name, count in usage.items() if isinstance(count, int) and count >= 0)
    read, written = counts.get("cache_read_input_tokens", 0), counts.get("cache_creation_input_tokens", 0)
    latest = Usage(
        # Here `input_tokens` is only what the cache had no part in.
        input_tokens=counts.get("input_tokens", 0) + read + written,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=counts.get("output_tokens", 0),
    )
    partial.update_usage(latest)


def _message(message: Message) -> Json:
    return {"role": message.role, "content": [block for part in message.parts if (block := _block(part))]}


def _block(part: Text | PictureContent | Answer | Thinking | Call) -> Json | None:
    match part:
        case Text():
            return {"type": "text", "text": part.text, **(part.replay or {})}
        case PictureContent():
            source = {"type": "base64", "media_type": part.media_type, "data": part.base64}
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
            call = {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.arguments)}
            return call | (part.replay or {})
        case Thinking(replay=dict(whole)) if "type" in whole:
            return whole
        case Thinking(replay=dict(replay)) if "signature" in replay:
            return {"type": "thinking", "thinking": part.text, **replay}
        case Thinking(replay=dict(replay)) if "data" in replay:
            return {"type": "redacted_thinking", **replay}
    return None


def _with_breakpoint(blocks: list[Json]) -> list[Json]:
    return [*blocks[:-1], {**blocks[-1], "cache_control": {"type": "ephemeral"}}]
