"""Chat Completions, as OpenAI, vLLM, Ollama, llama.cpp and most gateways speak it."""

from collections.abc import Iterator

from harness.llm.adapter import Delta
from harness.llm.endpoint import OPENAI
from harness.llm.failures import AttemptError
from harness.llm.transcript import Transcript
from harness.llm.types import (
    Answer,
    AssistantMessage,
    Call,
    Message,
    Picture,
    Request,
    Text,
    Thinking,
    UserMessage,
)
from harness.llm.wires.wire import Block, Draft, Json, Stop, Wire, data_url, dump, openai_usage, splice

_STOPS: dict[str, Stop] = {"length": "length", "model_length": "length", "content_filter": "refusal"}
_REASONING_FIELDS = ("reasoning_content", "reasoning")


class ChatWire(Wire):
    vendor = OPENAI
    path = "/chat/completions"
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

    def encode(self, message: Message) -> bytes:
        return dump(*_user(message)) if isinstance(message, UserMessage) else dump(_assistant(message))

    def body(self, request: Request, transcript: Transcript) -> bytes:
        options = self.options
        fields: Json = {
            "model": options.model,
            "stream": True,
            "stream_options": {"include_usage": True},
            "reasoning_effort": options.effort,
            "tools": [{"type": "function", "function": tool.model_dump()} for tool in request.tools] or None,
        }
        # Some other servers refuse a field that they do not know.
        if options.endpoint.official:
            fields["prompt_cache_key"] = request.cache_key[:64] or None
            fields["max_completion_tokens"] = options.max_output_tokens
        else:
            fields["max_tokens"] = options.max_output_tokens
        system = [dump({"role": "system", "content": request.system})] if request.system.strip() else []
        return splice(fields, "messages", system + transcript.encoded)

    def read(self, event: Json, draft: Draft) -> Iterator[Delta]:
        if usage := event.get("usage"):
            draft.usage = openai_usage(
                usage.get("prompt_tokens"), usage.get("prompt_tokens_details"), usage.get("completion_tokens")
            )
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            # A server that sends both names sends the same text under each.
            if name := next((name for name in _REASONING_FIELDS if delta.get(name)), None):
                thinking = draft.blocks.setdefault("thinking", Block("thinking", replay={"field": name}))
                thinking.pieces.append(delta[name])
                yield Delta("thinking", delta[name])
            for name in ("content", "refusal"):
                if delta.get(name):
                    draft.blocks.setdefault(name, Block("text")).pieces.append(delta[name])
                    yield Delta("text", delta[name])
            for piece in delta.get("tool_calls") or ():
                _read_call(piece, draft)
            if reason := choice.get("finish_reason"):
                if reason in ("error", "abort", "insufficient_system_resource"):
                    raise AttemptError.of(choice.get("error") or f"it stopped with the reason {reason!r}")
                draft.stop = "refusal" if "refusal" in draft.blocks else _STOPS.get(reason, "finished")


def _read_call(piece: Json, draft: Draft) -> None:
    function, index = piece.get("function") or {}, piece.get("index")
    keys = [key for key in draft.blocks if isinstance(key, tuple) and key[0] == index]
    block = draft.blocks[keys[-1]] if keys else None
    # Some servers give every call the same index, or none. There a call begins with its name.
    if block is None or (
        function.get("name") and (index is None or (piece.get("id") or block.id) != block.id)
    ):
        block = draft.blocks[index, len(keys)] = Block("call")
    block.id = block.id or piece.get("id") or ""
    block.name = block.name or function.get("name") or ""
    arguments = function.get("arguments") or ""
    block.pieces.append(dump(arguments).decode() if isinstance(arguments, dict) else arguments)
    if extra := piece.get("extra_content"):
        block.replay["extra_content"] = extra


def _user(message: UserMessage) -> Iterator[Json]:
    rest: list[Text | Picture] = []
    for part in message.parts:
        if not isinstance(part, Answer):
            rest.append(part)
            continue
        texts = [piece.text for piece in part.content if isinstance(piece, Text)]
        # A tool message cannot hold a picture, and nothing may come between tool messages.
        if pictures := [piece for piece in part.content if isinstance(piece, Picture)]:
            texts.append("(The picture is in the next user message.)")
            rest += [Text(text=f"The picture from tool call {part.call_id}:"), *pictures]
        yield {"role": "tool", "tool_call_id": part.call_id, "content": "\n".join(texts)}
    match rest:
        case [Text(text=text)]:
            yield {"role": "user", "content": text}
        case [_, *_]:
            yield {"role": "user", "content": [_content(part) for part in rest]}


def _content(part: Text | Picture) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    return {"type": "image_url", "image_url": {"url": data_url(part)}}


def _assistant(message: AssistantMessage) -> Json:
    spelled: Json = {"role": "assistant", "content": message.text or None}
    for part in message.parts:
        match part:
            case Thinking(replay={"field": str(name)}) if name in _REASONING_FIELDS:
                spelled[name] = spelled.get(name, "") + part.text
            case Call():
                function = {"name": part.name, "arguments": part.arguments}
                call = {"id": part.id, "type": "function", "function": function, **(part.replay or {})}
                spelled.setdefault("tool_calls", []).append(call)
    return spelled
