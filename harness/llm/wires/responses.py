"""OpenAI's Responses, with storage off: each request carries the whole history, reasoning included."""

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
from harness.llm.wires.wire import Block, Draft, Json, Wire, data_url, dump, openai_usage, splice


class ResponsesWire(Wire):
    vendor = OPENAI
    path = "/responses"
    efforts = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

    def encode(self, message: Message) -> bytes:
        return dump(*(_user(message) if isinstance(message, UserMessage) else _assistant(message)))

    def body(self, request: Request, transcript: Transcript) -> bytes:
        options = self.options
        fields: Json = {
            "model": options.model,
            "stream": True,
            "store": False,
            "instructions": request.system if request.system.strip() else None,
            # Strict mode, the default, would make every optional argument a required one.
            "tools": [{"type": "function", "strict": False, **tool.model_dump()} for tool in request.tools]
            or None,
            "reasoning": {"effort": options.effort} if options.effort else None,
            "max_output_tokens": options.max_output_tokens,
            "prompt_cache_key": request.cache_key[:64] or None,
        }
        return splice(fields, "input", transcript.encoded)

    def read(self, event: Json, draft: Draft) -> Iterator[Delta]:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                yield Delta("text", event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                yield Delta("thinking", event["delta"])
            case "response.output_item.done":
                # Only here is an item sure to be whole, and some servers send little else.
                _add(event["item"], draft)
            case "response.completed" | "response.incomplete":
                _finish(event["response"], draft)
            case "response.failed":
                raise AttemptError.of(event["response"].get("error"))
            case "error":
                raise AttemptError.of(event)


def _add(item: Json, draft: Draft) -> None:
    content = item.get("content") or []
    match item["type"]:
        case "message":
            pieces = [piece.get("text") or piece.get("refusal") or "" for piece in content]
            block = Block("text", pieces, replay=_pick(item, "id", "phase"))
            if any(piece.get("type") == "refusal" for piece in content):
                draft.stop = "refusal"
        case "function_call":
            block = Block("call", [item.get("arguments") or ""], replay=_pick(item, "id"))
            block.id, block.name = item.get("call_id") or "", item.get("name") or ""
            block.cut_off = item.get("status") == "incomplete"
        case "reasoning":
            block = Block(
                "thinking", ["\n\n".join(piece["text"] for piece in item.get("summary") or content)]
            )
            # With storage off, an id alone names nothing.
            if content or item.get("encrypted_content"):
                block.replay = {"summary": [], **_pick(item, "id", "summary", "content", "encrypted_content")}
        case _:
            return
    draft.blocks[len(draft.blocks)] = block


def _finish(response: Json, draft: Draft) -> None:
    if not draft.blocks:
        for item in response.get("output") or ():
            _add(item, draft)
    usage = response.get("usage") or {}
    draft.usage = openai_usage(
        usage.get("input_tokens"), usage.get("input_tokens_details"), usage.get("output_tokens")
    )
    if response.get("status") == "incomplete":
        reason = (response.get("incomplete_details") or {}).get("reason")
        draft.stop = "refusal" if reason == "content_filter" else "length"
    draft.stop = draft.stop or "finished"


def _pick(item: Json, *names: str) -> Json:
    return {name: item[name] for name in names if item.get(name)}


def _user(message: UserMessage) -> Iterator[Json]:
    rest = []
    for part in message.parts:
        if isinstance(part, Answer):
            texts = [piece.text for piece in part.content if isinstance(piece, Text)]
            output = (
                "\n".join(texts) if len(texts) == len(part.content) else list(map(_content, part.content))
            )
            yield {"type": "function_call_output", "call_id": part.call_id, "output": output}
        else:
            rest.append(_content(part))
    if rest:
        yield {"type": "message", "role": "user", "content": rest}


def _content(part: Text | Picture) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    return {"type": "input_image", "image_url": data_url(part), "detail": "auto"}


def _assistant(message: AssistantMessage) -> Iterator[Json]:
    # An item's id ties it to the reasoning before it, and the provider refuses either without the other.
    tied = any(isinstance(part, Thinking) for part in message.parts)
    for part in message.parts:
        replay = {name: value for name, value in (part.replay or {}).items() if tied or name != "id"}
        match part:
            case Thinking():
                yield {"type": "reasoning", **replay}
            case Text():
                content = [{"type": "output_text", "text": part.text, "annotations": []}]
                yield {
                    "type": "message",
                    "role": "assistant",
                    "status": "completed",
                    "content": content,
                    **replay,
                }
            case Call():
                yield {
                    "type": "function_call",
                    "call_id": part.id,
                    "name": part.name,
                    "arguments": part.arguments,
                    **replay,
                }
