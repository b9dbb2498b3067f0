"""What each failure leads to: another attempt, a smaller request, or one clear message."""

import json
import logging
import socket
import time
import traceback
from email.utils import formatdate

import pytest

from harness.llm import open_adapter
from harness.llm.adapter import Retry
from harness.llm.endpoint import ModelEndpoint
from harness.llm.errors import (
    ContextOverflowError,
    HistoryRefusedError,
    ModelAccessError,
    ModelError,
    PicturesRefusedError,
)
from harness.llm.failures import AttemptError, final_error
from harness.llm.types import Thinking, Usage
from harness.llm.vendors import OPENAI
from harness.testing import bash, reply
from harness.testing.servers import SERVERS, CutStream, HttpFault, StreamFault
from harness.testing.servers.http import HttpResponse, HttpServer
from tests.llm.histories import ask, png, user

HALF = reply("Half kept", bash("rm -rf build"))
KEY = "secret-0123456789abcdef"
PASSING = {
    "cut": CutStream(HALF),
    "dropped": CutStream(HALF, drop=True),
    "mid-stream": StreamFault(HALF),
    "overloaded": HttpFault(529),
    "rate": HttpFault(429, retry_after=0.001),
}


@pytest.mark.parametrize("fault", PASSING.values(), ids=PASSING)
async def test_a_passing_fault_is_retried_as_often_as_asked_with_nothing_half_kept(serve, wire, fault):
    server, adapter = await serve(wire, [*[fault] * 3, "Whole.", *[fault] * 4, "Again."], retries=3)
    seen = []
    response = await ask(adapter, progress=seen.append)
    assert [part.text for part in response.message.parts] == ["Whole."]
    assert sum(isinstance(event, Retry) for event in seen) == 3
    with pytest.raises(ModelError, match="Gave up after 4 attempts") as raised:
        await ask(adapter)
    assert type(raised.value) is ModelError
    assert len(server.requests) == 8
    assert (await ask(adapter)).message.text == "Again."


async def test_retry_after_is_obeyed(serve, wire):
    times = []

    def script(_):
        times.append(time.monotonic())
        return HttpFault(429, retry_after=0.2) if len(times) == 1 else "Now."

    _, adapter = await serve(wire, script)
    await ask(adapter)
    assert times[1] - times[0] >= 0.2


FINAL = {
    "key": (HttpFault(401), ModelAccessError, "_API_KEY"),
    "name": (HttpFault(404, "No such model"), ModelAccessError, "No such model. Check the model's name"),
    "quota": (HttpFault(429, "Your spend limit was reached"), ModelAccessError, "credit"),
    "long wait": (HttpFault(429, retry_after=3600), ModelError, "3600 s"),
    "overflow": (ContextOverflowError(""), ContextOverflowError, "status 400"),
    "no room": (reply(stop="length"), ContextOverflowError, "no room"),
    "history": (HttpFault(400, "messages.3: unexpected block"), HistoryRefusedError, "unexpected block"),
    "option": (HttpFault(400, "Unsupported value for effort"), ModelError, "effort"),
    "refusal": (reply(stop="refusal"), ModelError, "declined"),
}


@pytest.mark.parametrize(("fault", "kind", "words"), FINAL.values(), ids=FINAL)
async def test_what_no_retry_can_mend_is_raised_at_once(serve, wire, fault, kind, words):
    server, adapter = await serve(wire, [fault, "Never."])
    with pytest.raises(ModelError, match=words) as raised:
        await ask(adapter)
    assert type(raised.value) is kind
    assert len(server.requests) == 1


async def test_thinking_that_used_up_the_output_limit_is_no_reason_to_shrink(serve, wire):
    spent = reply(Thinking(text="Hm."), stop="length", usage=Usage(output_tokens=32_000))
    _, adapter = await serve(wire, [spent])
    response = await ask(adapter)
    assert (response.stop, response.usage.output_tokens) == ("length", 32_000)


@pytest.mark.parametrize("empty", [reply(), reply(" \n"), reply(Thinking(text="Hm."))])
async def test_an_empty_reply_is_a_reply_and_the_next_request_is_valid(serve, wire, empty):
    server, adapter = await serve(wire, [empty, "Here."])
    response = await ask(adapter)
    assert (response.stop, response.message.calls, len(server.requests)) == ("finished", (), 1)
    assert (await ask(adapter, user("Hi"), response.message, user("More"))).message.text == "Here."


async def test_a_model_that_turns_out_to_be_text_only_refuses_pictures(serve, wire):
    _, adapter = await serve(wire, [], {"sees_images": False})
    with pytest.raises(PicturesRefusedError):
        await ask(adapter, user(png()))


async def test_no_trace_of_an_error_holds_the_key(serve, wire, caplog):
    caplog.set_level(logging.DEBUG)
    _, adapter = await serve(
        wire, [HttpFault(500, f"No route for {KEY}\x1b[2J"), HttpFault(401, KEY)], api_key=KEY
    )
    seen = []
    with pytest.raises(ModelAccessError) as raised:
        await ask(adapter, progress=seen.append)
    assert seen[0].reason.endswith("No route for [key] [2J.")
    assert raised.value.__context__ is None
    assert KEY not in "".join(traceback.format_exception(raised.value)) + caplog.text


async def test_an_unreachable_endpoint_fails_at_the_first_attempt(wire):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        adapter = open_adapter(f"{wire}:m", base_url=f"http://me:hunter2@{address}")
        seen = []
        with pytest.raises(ModelError, match=f"^Cannot reach the model at http://{address}: .* is running.$"):
            await ask(adapter, progress=seen.append)
    await adapter.aclose()
    assert seen == []


async def test_a_server_that_was_there_is_waited_for(wire):
    async with SERVERS[wire](["Here."]) as server:
        adapter = open_adapter(server.model, base_url=server.url, backoff=0.001, retries=3)
        await ask(adapter)
    with pytest.raises(ModelError, match=r"Cannot reach.* Gave up after 4 attempts"):
        await ask(adapter)
    await adapter.aclose()


class Impostor(HttpServer):
    def __init__(self, content_type, body):
        super().__init__()
        self.response = HttpResponse(200, [body], {"content-type": content_type})

    async def respond(self, path, headers, body):
        return self.response


@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("text/html", b"<h1>Sign in</h1>"),
        ("application/json", b"{}"),
        ("text/event-stream", b"event: message_start\ndata: {oops\n\n"),
        ("text/event-stream", b"event: message_start\ndata: \xff\n\n"),
        ("text/event-stream", b"event: message_start\ndata: [1]\n\n"),
        ("text/event-stream", b'data: {"choices": [{"delta": {"content": 7}, "finish_reason": "stop"}]}\n\n'),
    ],
)
async def test_a_server_that_speaks_no_wire_gives_a_model_error(wire, content_type, body):
    async with Impostor(content_type, body) as server:
        adapter = open_adapter(f"{wire}:m", base_url=f"http://127.0.0.1:{server.port}", retries=0)
        with pytest.raises(ModelError, match=r"^The model at http://127"):
            await ask(adapter)
        await adapter.aclose()


def upstream(raw):
    """How OpenRouter passes on another provider's error."""
    raw = raw if isinstance(raw, str) else json.dumps(raw)
    return {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}}


def test_the_cause_that_a_gateway_wrapped_is_shown():
    failure = AttemptError.from_body(upstream({"error": {"message": "Bad top_k."}}), 400)
    assert failure.text == "Provider returned error: Bad top_k."


@pytest.mark.parametrize(
    ("status", "body", "kind", "window"),
    [
        (400, "prompt is too long: 201000 tokens > 200000 maximum", ContextOverflowError, 200_000),
        (400, "input length and `max_tokens` exceed context limit: 7 + 2 > 8", ContextOverflowError, 8),
        (400, {"message": "This model's maximum context length is 8192 tokens."}, ContextOverflowError, 8192),
        (400, {"message": "exceeds the available context size (2048 tokens)"}, ContextOverflowError, 2048),
        (400, [{"error": {"message": "The input token count (9) is too high"}}], ContextOverflowError, None),
        (None, {"code": "context_length_exceeded", "message": "Too much."}, ContextOverflowError, None),
        (413, "<html>Too large</html>", ContextOverflowError, None),
        (429, {"message": "Request too large for this model: TPM"}, ContextOverflowError, None),
        (429, {"message": "Too many input tokens a minute; mind the context length"}, type(None), None),
        (429, {"error": {"code": "insufficient_quota", "message": "No."}}, ModelAccessError, None),
        (400, {"message": "Your credit balance is too low"}, ModelAccessError, None),
        (400, {"message": "Invalid `signature` in `thinking` block"}, HistoryRefusedError, None),
        (400, {"message": "Invalid value.", "param": "input[3].id"}, HistoryRefusedError, None),
        (404, {"message": "Item with id 'rs_1' not found."}, HistoryRefusedError, None),
        (500, {"message": "Failed to parse tool call arguments as JSON"}, HistoryRefusedError, None),
        (500, {"message": "image input is not supported"}, PicturesRefusedError, None),
        (None, {"error": {"code": 502, "message": "Upstream failed"}}, type(None), None),
        (None, {"error": {"type": "overloaded_error"}}, type(None), None),
        (502, None, type(None), None),
        (None, {"code": 502, "message": "Input exceeds the context window."}, ContextOverflowError, None),
        (500, "ContextWindowExceededError: maximum context length is 8192", ContextOverflowError, 8192),
        (400, {"message": "Slow down.", "code": "rate_limit_exceeded"}, type(None), None),
        (501, "<html><title>Unsupported method</title>", ModelAccessError, None),
        (400, "Range of input length should be [1, 30720]", ContextOverflowError, 30720),
        (400, {"message": "Too long.", "type": "too_many_prompt_tokens"}, ContextOverflowError, None),
        (400, {"message": "Input is too long for requested model."}, ContextOverflowError, None),
        (400, "Input token count (9) exceeds the most tokens allowed (8)", ContextOverflowError, 8),
        (400, upstream({"error": {"message": "prompt is too long: 9 tokens > 8"}}), ContextOverflowError, 8),
        (400, upstream("Invalid `signature` in `thinking` block"), HistoryRefusedError, None),
        (400, {"message": "messages.2: bad tool call of image", "code": "tool_use_failed"}, type(None), None),
        (403, {"message": "Not for you.", "code": "multimodal_not_enabled"}, PicturesRefusedError, None),
        (404, {"message": "No endpoints found that support image input"}, PicturesRefusedError, None),
        (400, {"message": "messages[1].content must be a string"}, PicturesRefusedError, None),
        (502, "<!DOCTYPE html><meta name=image><p>context window, spend limit", type(None), None),
        (400, "<html><title>Bad image in messages.2</title>", ModelError, None),
        (503, {"message": "The image service is down; mind the context window"}, type(None), None),
        (None, {"code": "bio_policy", "message": "This input was blocked."}, ModelError, None),
        (None, {"code": "data_inspection_failed", "message": "Bad output."}, ModelError, None),
        (403, {"message": "Your input was flagged by moderation"}, ModelError, None),
        (400, {"code": "invalid-argument", "error": "Incorrect API key provided."}, ModelAccessError, None),
        (400, [{"error": {"message": "API key not valid."}}], ModelAccessError, None),
        (400, {"message": "llama-vision is not a valid model ID"}, ModelAccessError, None),
        (400, {"message": "Param Incorrect", "param": "Not supported model x"}, ModelAccessError, None),
        (404, {"message": "model: llama-vision"}, ModelAccessError, None),
        (400, {"message": "'messages[0].role' does not support 'system'"}, ModelAccessError, None),
        (500, {"message": "tools param requires --jinja flag"}, ModelAccessError, None),
        (400, {"message": "tools.0.input_schema: Input does not match the shape"}, ModelError, None),
        (422, {"detail": [{"loc": ["body", "tools"], "input": {}, "msg": "No."}]}, ModelError, None),
        (400, {"message": "Something in your message or input is off"}, ModelError, None),
        (400, {"message": "No tool output found for function call a."}, HistoryRefusedError, None),
    ],
)
def test_errors_are_sorted_by_their_words(status, body, kind, window):
    error = final_error(
        AttemptError.from_body(body, status), ModelEndpoint(OPENAI, OPENAI.url, KEY), pictures=True
    )
    assert type(error) is kind
    assert getattr(error, "window", None) == window


def test_retry_after_comes_in_three_forms_or_is_ignored():
    def wait(**headers):
        return AttemptError.from_body(
            "", 429, {k.replace("_", "-"): v for k, v in headers.items()}
        ).retry_after

    assert wait(retry_after="2") == 2
    assert wait(retry_after="2", retry_after_ms="1500") == 1.5
    assert 50 < wait(retry_after=formatdate(time.time() + 60, usegmt=True)) <= 60
    assert [wait(), wait(retry_after="soon"), wait(retry_after="nan"), wait(retry_after="1:x")] == [None] * 4
