"""The wire format of the Chat Completions API: OpenAI, vLLM, Ollama, llama.cpp and most gateways."""

from collections.abc import Iterator

from harness.llm import quirks
from harness.llm.adapter import Delta
from harness.llm.failures import AttemptError
from harness.llm.types import (
    Answer,
    AssistantMessage,
    Call,
    Message,
    PictureContent,
    Request,
    StopReason,
    Text,
    Thinking,
    UserMessage,
)
from harness.llm.wires.attachments import Json, attachments
from harness.llm.wires.wire import DONE, Block, PartialResponse, Wire, encode_json, openai_usage

_STOPS: dict[str, StopReason] = {"length": "length", "model_length": "length", "content_filter": "refusal"}
_KNOWN_IN_DELTA = ("role", "content", "refusal", "tool_calls", *quirks.REASONING_FIELDS)


class ChatWire(Wire):
    """Encodes Chat Completions requests, and parses their streams.

    A reply has one `Thinking` at most, which holds all that is attached to the message as a whole.

    In its replay data, `field` names the field that its text came in. The rest are the message's fields.
    """

    path = "/chat/completions"

    def encode(self, message: Message) -> bytes:
        if isinstance(message, UserMessage):
            return encode_json(*_user(message, self.dialect))
        return encode_json(_assistant(message, self.dialect))

    def body(self, request: Request) -> bytes:
        fields: Json = {
            "stream_options": {"include_usage": True},
            "reasoning_effort": self.effort,
            "tools": [{"type": "function", "function": tool.model_dump()} for tool in request.tools] or None,
        }
        # Some other servers refuse a field that they do not know.
        if self.endpoint.is_official:
            fields["prompt_cache_key"] = request.cache_key[:64] or None
        newer = self.endpoint.is_official or self.dialect.says_max_completion_tokens
        fields["max_completion_tokens" if newer else "max_tokens"] = self.output_limit
        system = (
            [encode_json({"role": "system", "content": request.system})] if request.system.strip() else []
        )
        return self.build_body(fields, "messages", system + self.histories.encode(request.messages).encoded)

    def is_keep_alive(self, event: Json) -> bool:
        """Also true of a chunk that holds nothing, which some gateways send as a keep-alive."""
        if "choices" not in event or event.get("usage") or event.get("error"):
            return super().is_keep_alive(event)
        return not any(
            choice.get("finish_reason") or choice.get("error") or _holds_something(choice.get("delta") or {})
            for choice in event["choices"] or ()
        )

    def read(self, event: Json, partial: PartialResponse) -> Iterator[Delta]:
        # Some servers give no finish reason. Usage and an orderly end show that the reply is whole.
        if event is DONE and partial.stop is None and partial.usage.input_tokens:
            _read_stop("stop", partial)
        # Kimi puts usage in the choice, and Groq in a field of its own.
        for place in (*(event.get("choices") or ()), event.get("x_groq") or {}, event):
            if usage := place.get("usage"):
                partial.update_usage(openai_usage(usage, "prompt_tokens", "completion_tokens"))
        for choice in event.get("choices") or ():
            reason = choice.get("finish_reason")
            if choice.get("error") or reason in quirks.FAILED_FINISH_REASONS:
                error = choice.get("error") or event.get("error")
                raise AttemptError.from_body(error or f"it stopped with the reason {reason!r}")
            delta = choice.get("delta") or {}
            yield from _read_reasoning(delta, partial)
            for name in ("content", "refusal"):
                yield from _read_content(name, delta.get(name) or "", partial)
            for piece in delta.get("tool_calls") or ():
                _read_call(piece, partial)
            if reason:
                _read_stop(reason, partial)


def _holds_something(delta: Json) -> bool:
    return any(value for name, value in delta.items() if name != "role")


def _read_stop(reason: str, partial: PartialResponse) -> None:
    partial.stop = "refusal" if "refusal" in partial.blocks else _STOPS.get(reason, "finished")


def _thinking(partial: PartialResponse) -> Block:
    # It goes first even if it comes last, as a signature may: thinking that ends a message is not sent back.
    if "thinking" not in partial.blocks:
        partial.blocks = {"thinking": Block("thinking", attached=[{}]), **partial.blocks}
    return partial.blocks["thinking"]


def _add_reasoning(text: str, field: str | None, partial: PartialResponse) -> Delta:
    block = _thinking(partial)
    block.pieces.append(partial.record_streamed(text))
    if field and (text or "field" not in block.attached[0]):
        block.attached[0]["field"] = field
    return Delta("thinking", text)


def _read_reasoning(delta: Json, partial: PartialResponse) -> Iterator[Delta]:
    # A server that sends both names sends the same text under each. An empty one must go back too.
    names = [name for name in quirks.REASONING_FIELDS if delta.get(name) is not None]
    if names:
        name = next(filter(delta.get, names), names[0])
        yield _add_reasoning(delta[name], name, partial)
    if attached := attachments(delta, _KNOWN_IN_DELTA):
        _thinking(partial).attached.append(attached)
        if not any(map(delta.get, names)):
            for detail in attached.get("reasoning_details", ()):
                yield _add_reasoning(detail.get("text") or detail.get("summary") or "", None, partial)


def _read_content(name: str, content: str | list[Json], partial: PartialResponse) -> Iterator[Delta]:
    """Mistral sends a list of parts, with thinking among them."""
    for part in content if isinstance(content, list) else [{"text": content}]:
        if thought := part.get("thinking"):
            text = thought if isinstance(thought, str) else "".join(p.get("text") or "" for p in thought)
            yield _add_reasoning(text, "content", partial)
        elif text := part.get("text") or "":
            partial.blocks.setdefault(name, Block("text")).pieces.append(partial.record_streamed(text))
            yield Delta("text", text)
        if "thinking" in part and (attached := attachments(part, ("type", "thinking"))):
            _thinking(partial).attached.append({"content": attached})


def _read_call(piece: Json, partial: PartialResponse) -> None:
    function, index = piece.get("function") or {}, piece.get("index")
    keys = [key for key in partial.blocks if isinstance(key, tuple) and key[0] == index]
    block = partial.blocks[keys[-1]] if keys else None
    # Some servers give every call the same index, or none. There a call begins with its name.
    if block is None or (
        function.get("name") and (index is None or (piece.get("id") or block.id) != block.id)
    ):
        block = partial.blocks[index, len(keys)] = Block("call")
    block.id = block.id or piece.get("id") or ""
    block.name = block.name or function.get("name") or ""
    arguments = function.get("arguments") or ""
    block.pieces.append(
        partial.record_streamed(encode_json(arguments).decode() if isinstance(arguments, dict) else arguments)
    )
    block.attached.append(attachments(piece, ("id", "type", "function")))
    if inner := attachments(function, ("name", "arguments")):
        block.attached.append({"function": inner})


def _user(message: UserMessage, dialect: quirks.Dialect) -> Iterator[Json]:
    rest: list[Text | PictureContent] = []
    for part in message.parts:
        if not isinstance(part, Answer):
            rest.append(part)
            continue
        texts = [piece.text for piece in part.content if isinstance(piece, Text)]
        # A tool message cannot hold a picture, and nothing may come between tool messages.
        if pictures := [piece for piece in part.content if isinstance(piece, PictureContent)]:
            texts.append("(The picture is in the next user message.)")
            rest += [Text(text=f"The picture from tool call {part.call_id}:"), *pictures]
        yield {"role": "tool", "tool_call_id": part.call_id, "content": "\n".join(texts)}
    if not rest:
        return
    if dialect.needs_reply_after_results and isinstance(message.parts[0], Answer):
        yield {"role": "assistant", "content": "I have read the results."}
    texts = [part.text for part in rest if isinstance(part, Text)]
    if len(texts) == len(rest) and (len(texts) == 1 or dialect.needs_string_content):
        yield {"role": "user", "content": "\n\n".join(texts)}
    else:
        yield {"role": "user", "content": [_content(part) for part in rest]}


def _content(part: Text | PictureContent) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": {"url": part.data_url}}


def _assistant(message: AssistantMessage, dialect: quirks.Dialect) -> Json:
    fields: Json = {"role": "assistant", "content": message.text or None}
    for part in message.parts:
        match part:
            case Thinking():
                _add_thinking(part, fields, dialect)
            case Call():
                fields.setdefault("tool_calls", []).append(_call(part))
    if calls := fields.get("tool_calls"):
        if dialect.needs_reasoning_content:
            fields["reasoning_content"] = fields.get("reasoning_content") or " "
        if dialect.needs_thought_signature:
            calls[0].setdefault("extra_content", quirks.STAND_IN_THOUGHT_SIGNATURE)
    return fields


def _add_thinking(part: Thinking, fields: Json, dialect: quirks.Dialect) -> None:
    attached: Json = dict(part.replay or {})
    field, in_part = attached.pop("field", None), attached.pop("content", {})
    if field == "content":
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": part.text}], **in_part}
        said = [{"type": "text", "text": fields["content"]}] if fields["content"] else []
        fields["content"] = [thought, *said]
    elif field in quirks.REASONING_FIELDS and field not in dialect.refused_fields:
        fields[field] = fields.get(field, "") + part.text
    fields.update(attached)


def _call(call: Call) -> Json:
    attached: Json = dict(call.replay or {})
    function = {"name": call.name, "arguments": call.arguments, **attached.pop("function", {})}
    return {"id": call.id, "type": "function", "function": function, **attached}
