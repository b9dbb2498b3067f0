"""The wire format of OpenAI's Responses API."""

from collections.abc import Iterator

from harness.llm.adapter import Delta
from harness.llm.failures import AttemptError
from harness.llm.types import (
    Answer,
    AssistantMessage,
    Call,
    Message,
    PictureContent,
    Request,
    Text,
    Thinking,
    Usage,
    UserMessage,
)
from harness.llm.wires.attachments import Json, attachments
from harness.llm.wires.wire import Block, PartialResponse, Wire, encode_json, openai_usage


class ResponsesWire(Wire):
    """Encodes Responses requests, and parses their streams.

    Storage is off, so each request carries the whole history, reasoning included.
    """

    path = "/responses"

    def encode(self, message: Message) -> bytes:
        return encode_json(*(_user(message) if isinstance(message, UserMessage) else _assistant(message)))

    def body(self, request: Request) -> bytes:
        fields: Json = {
            "store": False,
            "instructions": request.system if request.system.strip() else None,
            # Strict mode, the default, would make every optional argument a required one.
            "tools": [{"type": "function", "strict": False, **tool.model_dump()} for tool in request.tools]
            or None,
            "reasoning": {"effort": self.effort} if self.effort else None,
            "max_output_tokens": self.output_limit,
            "prompt_cache_key": request.cache_key[:64] or None,
        }
        if self.dialect.asks_for_encrypted_reasoning:
            fields["include"] = ["reasoning.encrypted_content"]
        return self.build_body(fields, "input", self.histories.encode(request.messages).encoded)

    def read(self, event: Json, partial: PartialResponse) -> Iterator[Delta]:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                yield Delta("text", partial.record_streamed(event["delta"]))
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                yield Delta("thinking", partial.record_streamed(event["delta"]))
            case "response.function_call_arguments.delta":
                partial.record_streamed(event["delta"])
            case "response.output_item.done":
                # Only here is an item sure to be whole, and some servers send little else.
                _add_item(event["item"], event.get("output_index"), partial)
            case "response.completed" | "response.incomplete":
                _finish({"status": event["type"].removeprefix("response."), **event["response"]}, partial)
            case "response.failed":
                partial.usage = _usage(event["response"])
                raise AttemptError.from_body(event["response"].get("error"))
            case "error":
                raise AttemptError.from_body(event)


def _add_item(item: Json, index: int | None, partial: PartialResponse) -> None:
    content = item.get("content") or []
    match item["type"]:
        case "message":
            pieces = [piece.get("text") or piece.get("refusal") or "" for piece in content]
            block = Block("text", pieces, attached=[attachments(item, ("type", "role", "content"))])
            if any(piece.get("type") == "refusal" for piece in content):
                partial.stop = "refusal"
        case "function_call":
            attached = attachments(item, ("type", "call_id", "name", "arguments"))
            block = Block("call", [item.get("arguments") or ""], attached=[attached])
            block.id, block.name = item.get("call_id") or "", item.get("name") or ""
            block.cut_off = item.get("status") == "incomplete"
        case "reasoning":
            block = Block(
                "thinking", ["\n\n".join(piece["text"] for piece in item.get("summary") or content)]
            )
            # With storage off, an id alone names nothing.
            if content or item.get("encrypted_content"):
                block.attached = [{"summary": [], **attachments(item, ("type",))}]
        case _:
            # Kept whole, as thinking with no text, which only this model is sent.
            block = Block("thinking", attached=[item])
    # Items need not end in their order, and some servers give them all one index.
    partial.blocks[index or 0, len(partial.blocks)] = block


def _finish(response: Json, partial: PartialResponse) -> None:
    if not partial.blocks:
        for index, item in enumerate(response.get("output") or ()):
            _add_item(item, index, partial)
    partial.blocks = dict(sorted(partial.blocks.items()))
    partial.usage = _usage(response)
    if response.get("status") == "incomplete":
        reason = (response.get("incomplete_details") or {}).get("reason")
        partial.stop = "refusal" if reason == "content_filter" else "length"
    partial.stop = partial.stop or "finished"


def _usage(response: Json) -> Usage:
    return openai_usage(response.get("usage") or {}, "input_tokens", "output_tokens")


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


def _content(part: Text | PictureContent) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    return {"type": "input_image", "image_url": part.data_url, "detail": "auto"}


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
