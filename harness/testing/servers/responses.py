"""A test server for OpenAI's Responses API, with storage off."""

from collections.abc import Iterator

from pydantic_core import from_json

from harness.llm.types import Answer, AssistantPart, Call, Content, Text, Thinking, UserPart
from harness.testing.model import stream_pieces
from harness.testing.servers.faults import HttpFault
from harness.testing.servers.rules import Json, picture_at, require, require_name, sign, usage_fields
from harness.testing.servers.server import ModelServer, ScriptedTurn


class ResponsesServer(ModelServer):
    """A `ModelServer` that enforces OpenAI's rules for Responses requests.

    It adds two rules of llama.cpp: every item has a type, and arguments must parse.
    """

    wire = "openai"
    path = "/v1/responses"
    overflow_message = "Your input exceeds the context window of this model."

    def head(self, body: Json) -> tuple[str, list[Json], list[Json]]:
        require(body.get("store") is False, "store: this organisation keeps no data")
        require(len(body.get("prompt_cache_key", "")) <= 64, "prompt_cache_key: at most 64 characters")
        for tool in body.get("tools", ()):
            schema = tool["parameters"]
            all_required = set(schema.get("required", ())) == set(schema.get("properties", ()))
            require(
                all_required or tool.get("strict") is False, "tools: strict mode has no optional arguments"
            )
        return body.get("instructions", ""), body.get("tools", []), body["input"]

    def is_assistant(self, item: Json) -> bool:
        return item["type"] in ("reasoning", "function_call") or item.get("role") == "assistant"

    def user_parts(self, items: list[Json]) -> Iterator[UserPart]:
        for item in items:
            if item["type"] == "function_call_output":
                yield Answer(call_id=item["call_id"], content=_content(item["output"]))
            else:
                require(item["role"] == "user" and item["content"], "input: expected a user message")
                yield from _content(item["content"])

    def assistant_parts(self, items: list[Json], digest: str) -> Iterator[AssistantPart]:
        require(items[-1]["type"] != "reasoning", "input: a reasoning item lacks its required following item")
        reasoned = any(item["type"] == "reasoning" for item in items)
        for item in items:
            tied = item.get("id", "").endswith("_tied")
            require(reasoned or not tied, f"input: item {item.get('id')} lacks its required reasoning item")
            match item["type"]:
                case "reasoning":
                    if not item.get("encrypted_content"):
                        raise HttpFault(
                            404, f"Item with id {item['id']!r} not found. Items are not persisted."
                        )
                    text = "".join(piece["text"] for piece in item["summary"])
                    require(
                        item["encrypted_content"] == sign(digest, text), "The encrypted content is invalid."
                    )
                    yield Thinking(text=text)
                case "function_call":
                    self.call_id(item["call_id"], "input: call_id", ".{1,64}")
                    require(
                        isinstance(from_json(item["arguments"]), dict), "input: arguments must be an object"
                    )
                    name = require_name(item["name"], "input: name", 64)
                    yield Call(id=item["call_id"], name=name, arguments=item["arguments"])
                case _:
                    for piece in item["content"]:
                        require(piece["type"] == "output_text", "input: the assistant's text is output_text")
                        yield Text(text=piece["text"], replay={"phase": item.get("phase")})

    def events(self, turn: ScriptedTurn) -> Iterator[Json]:
        yield {"type": "response.created", "response": {**_response(turn), "status": "in_progress"}}
        for index, (part, item) in enumerate(zip(turn.message.parts, _output(turn), strict=True)):
            place = {"output_index": index, "item_id": item["id"]}
            begun = {"id": item["id"], "type": item["type"], "status": "in_progress"}
            yield {"type": "response.output_item.added", "output_index": index, "item": begun}
            name = {
                "text": "output_text",
                "thinking": "reasoning_summary_text",
                "call": "function_call_arguments",
            }
            for piece in stream_pieces(part.arguments if isinstance(part, Call) else part.text):
                yield {"type": f"response.{name[part.kind]}.delta", **place, "delta": piece}
            yield {"type": "response.output_item.done", "output_index": index, "item": item}

    def ending(self, turn: ScriptedTurn) -> Iterator[Json | str]:
        reason = {"finished": None, "length": "max_output_tokens", "refusal": "content_filter"}[turn.stop]
        status = "incomplete" if reason else "completed"
        response = {
            **_response(turn),
            "status": status,
            "incomplete_details": {"reason": reason} if reason else None,
            "output": list(_output(turn)),
            "usage": usage_fields(turn.usage, "input_tokens", "output_tokens"),
        }
        yield {"type": f"response.{status}", "response": response}

    def stream_error(self) -> Json:
        error = {"code": "server_error", "message": "Overloaded"}
        return {"type": "response.failed", "response": {"status": "failed", "error": error}}


def _content(content: str | list[Json]) -> tuple[Content, ...]:
    if isinstance(content, str):
        return (Text(text=content),)
    return tuple(
        Text(text=p["text"]) if p["type"] == "input_text" else picture_at(p["image_url"]) for p in content
    )


def _response(turn: ScriptedTurn) -> Json:
    return {"id": f"resp_{turn.digest[:24]}", "object": "response", "model": turn.body["model"], "output": []}


def _output(turn: ScriptedTurn) -> Iterator[Json]:
    parts = turn.message.parts
    phase = "commentary" if turn.message.calls else "final_answer"
    tied = ""
    for index, part in enumerate(parts):
        id = f"{turn.digest[:24]}{index}{tied}"
        status = "incomplete" if turn.stop != "finished" and index == len(parts) - 1 else "completed"
        match part:
            case Thinking():
                tied = "_tied"
                summary = [{"type": "summary_text", "text": part.text}] if part.text else []
                sealed = sign(turn.digest, part.text)
                yield {"type": "reasoning", "id": f"rs_{id}", "summary": summary, "encrypted_content": sealed}
            case Text():
                content = [{"type": "output_text", "text": part.text, "annotations": []}]
                message = {"role": "assistant", "phase": phase, "content": content}
                yield {"type": "message", "id": f"msg_{id}", "status": status, **message}
            case Call():
                call = {"call_id": part.id, "name": part.name, "arguments": part.arguments}
                yield {"type": "function_call", "id": f"fc_{id}", "status": status, **call}
