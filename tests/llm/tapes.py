"""A server that plays responses written by hand, for what the strict servers never send."""

import json

from harness.testing.servers.http import HttpResponse, HttpServer

USAGE = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 2}}


class Tape(HttpServer):
    """Each step is a response, or a function from the request's body to one. The last step repeats."""

    def __init__(self, steps):
        super().__init__()
        self.bodies = []
        self._steps = steps

    async def respond(self, path, headers, body):
        self.bodies.append(json.loads(body))
        step = self._steps[min(len(self.bodies), len(self._steps)) - 1]
        return step(self.bodies[-1]) if callable(step) else step


def line(event):
    return f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode()


def stream(*events, **options):
    return HttpResponse(200, list(map(line, events)), {"content-type": "text/event-stream"}, **options)


def refusal(message, status=400, **fields):
    return HttpResponse(status, [json.dumps({"error": {"message": message, **fields}}).encode()])


def chunk(delta, finish_reason=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def chat(*deltas):
    return stream(*map(chunk, deltas), chunk({}, "stop"), USAGE, "[DONE]")


def chat_call(id="a", **fields):
    return {"tool_calls": [{"index": 0, "id": id, "function": {"name": "Bash", "arguments": "{}"}, **fields}]}


def message_events(*blocks, stop=None):
    """Each block is a list of its start and its deltas."""
    yield {"type": "message_start", "message": {"usage": {"input_tokens": 10, "output_tokens": 1}}}
    for index, (start, *deltas) in enumerate(blocks):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {
        "type": "message_delta",
        "delta": stop or {"stop_reason": "end_turn"},
        "usage": {"output_tokens": 2},
    }
    yield {"type": "message_stop"}


def response_events(*items, order=None):
    for index in order or range(len(items)):
        yield {"type": "response.output_item.done", "output_index": index, "item": items[index]}
    yield {"type": "response.completed", "response": {"usage": {"input_tokens": 10, "output_tokens": 2}}}


HELLO = {
    "anthropic": stream(*message_events([{"type": "text", "text": "Hello."}])),
    "openai": stream(*response_events({"type": "message", "content": [{"text": "Hello."}]})),
    "openai-chat": chat({"content": "Hello."}),
}
