"""The ways in which servers that speak Chat Completions differ from OpenAI."""

import json

import pytest

from harness.llm.adapter import ModelInfo
from harness.llm.endpoint import ModelEndpoint
from harness.llm.failures import AttemptError
from harness.llm.vendors import OPENAI
from harness.llm.wires.chat import ChatWire
from harness.llm.wires.wire import PartialResponse

WIRE = ChatWire(ModelInfo("openai-chat:m"), ModelEndpoint(OPENAI, "http://localhost", ""))


def read(*deltas, reason="stop"):
    draft = PartialResponse()
    for choice in [*({"delta": delta} for delta in deltas), {"finish_reason": reason}]:
        list(WIRE.read({"choices": [choice]}, draft))
    return draft.response("m").message


def piece(arguments, name=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [
            piece('{"n"', "A", index=0),
            piece('{"n"', "B", index=1),
            piece(":1}", index=0),
            piece(":2}", index=1),
        ],
        [piece('{"n":1}', "A", index=0, id="a"), piece('{"n":2}', "B", index=0, id="b")],
        [piece('{"n":1}', "A"), piece('{"n"', "B"), piece(":2}")],
        [
            piece('{"n"', "A", index=0, id="a"),
            piece(":1}", "A", index=0, id="a"),
            piece({"n": 2}, "B", index=1),
        ],
    ],
    ids=["interleaved", "one index", "no index", "repeated name, and an object"],
)
def test_calls_are_told_apart(deltas):
    assert [(call.name, call.arguments) for call in read(*deltas).calls] == [
        ("A", '{"n":1}'),
        ("B", '{"n":2}'),
    ]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_goes_back_under_the_name_it_came_with(name):
    message = read({name: "Hm"}, {name: "."}, {"content": "Hi"})
    assert json.loads(WIRE.encode(message)) == {"role": "assistant", "content": "Hi", name: "Hm."}


def test_a_character_split_between_chunks_is_whole():
    message = read({"content": "\ud83d"}, {"content": "\ude42"}, piece('"\ud83d', "A"), piece('\ude42"'))
    assert (message.text, message.calls[0].arguments) == ("🙂", '"🙂"')


def test_an_error_given_as_the_finish_reason_is_a_failure():
    with pytest.raises(AttemptError):
        read({"content": "Half"}, reason="error")
