"""No history, however odd, makes a request that a provider refuses or that edits the one before."""

import gc
import weakref

import pytest
from anyio.from_thread import start_blocking_portal
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness.llm import open_adapter
from harness.llm.adapter import ModelInfo
from harness.llm.encoding import HistoryEncoder
from harness.llm.errors import ModelError
from harness.llm.types import Answer, AssistantMessage, Call, PictureContent, Text, Thinking, UserMessage
from harness.testing import bash, reply
from harness.testing.servers import SERVERS
from tests.llm.histories import answer, ask, extends, png, user

words = st.sampled_from(["", " ", "\n", "\ud83d", "a\udc00b", "\0", '"\\', "é🙂"]) | st.text(max_size=8)
ids = st.sampled_from(["", "a", "a", "b", "call_1", "call_2", "functions.Bash:0", "x" * 300, "\ud83d"])
arguments = words | st.sampled_from(
    [
        *("{}", '{"command": "ls"}', '{"command": "l', "null", "[1]", '{"a": NaN}', '{"a": 1e999}'),
        *(r'{"a": "\ud83d"}', '{"a": "\ud83d"}', '{"a":' * 3000 + "1" + "}" * 3000, f'{{"a": {"9" * 5000}}}'),
    ]
)
texts = st.builds(Text, text=words)
calls = st.builds(Call, id=ids, name=words | st.sampled_from(["Bash", "B" * 99]), arguments=arguments)
pictures = st.sampled_from(
    [png(), png(9000, 1), PictureContent(media_type="image/bmp", data=b"BM", width=1, height=1)]
)
answers = st.builds(
    Answer, call_id=ids, content=st.lists(texts | pictures, max_size=2), is_error=st.booleans()
)
foreign_thinking = st.builds(Thinking, text=words, replay=st.just({"signature": "x", "field": "reasoning"}))
users = st.builds(UserMessage, parts=st.lists(texts | pictures | answers, max_size=4))
foreigners = st.builds(
    AssistantMessage,
    parts=st.lists(texts | calls | foreign_thinking, max_size=3),
    model=st.just("other:model"),
)
replies = st.builds(
    lambda parts, stop: reply(*parts, stop=stop),
    st.lists(texts | calls | st.builds(Thinking, text=words), max_size=4),
    st.sampled_from(["finished", "length", "refusal"]),
)


@pytest.mark.parametrize("wire", SERVERS)
def test_no_history_is_refused_and_each_request_extends_the_last(wire):
    """A step is a message put straight in the history, or a reply that the server signs and sends."""
    playing = []

    async def play(steps):
        history, last = [], None
        for step in [*steps, reply("The end.")]:
            if isinstance(step, UserMessage | AssistantMessage):
                history.append(step)
                continue
            playing[:] = [step]
            try:
                response = await ask(adapter, *(history := history or [user("Go")]))
            except ModelError:
                response = None
            assert server.refusals == []
            assert last is None or extends(server.requests[-1], last)
            if response:
                stored = type(response).model_validate_json(response.model_dump_json())
                history.append(stored.message)
                last = server.requests[-1]
        assert response is not None

    @settings(max_examples=50)
    @example([user(), reply(), user("Late.")])
    @given(st.lists(users | users | foreigners | replies | replies, min_size=4, max_size=12))
    def check(steps):
        server.refusals.clear()
        portal.call(play, steps)

    with SERVERS[wire](lambda _: playing[0]) as server, start_blocking_portal() as portal:
        adapter = open_adapter(server.model, base_url=server.url, retries=0)
        try:
            check()
        finally:
            portal.call(adapter.aclose)


def said(*parts):
    return AssistantMessage(parts=parts, model="m")


def repaired(*messages):
    return HistoryEncoder(ModelInfo("m"), lambda _: b"").encode(messages).messages


def test_calls_that_share_an_id_keep_their_own_answers():
    twin = Call(id="same", name="Bash", arguments="{}")
    _, calls, results = repaired(
        user("Go"), said(twin, twin), user("Note", answer(twin, "1"), answer(twin, "2"))
    )
    first, second = calls.calls
    assert first.id != second.id
    assert results == user(answer(first, "1"), answer(second, "2"), "Note")


def test_an_answer_to_no_call_is_kept_as_text():
    [message] = repaired(user("Go"), user(answer(bash("ls"), "a.py")))
    assert [part.text for part in message.parts] == ["Go", "Output of an earlier tool call:", "a.py"]


def test_a_long_session_encodes_each_message_at_most_twice_beside_another():
    encoded = []
    transcripts = HistoryEncoder(ModelInfo("m"), lambda message: encoded.append(message) or b"")
    histories = [user("One")], [user("Two")]
    for _ in range(500):
        for history in histories:
            call = bash("ls")
            history += [said(call), user(answer(call, "a"))]
            transcripts.encode(tuple(history))
    assert len(encoded) <= 2 * sum(map(len, histories))


def test_an_edited_history_is_encoded_afresh():
    transcripts = HistoryEncoder(ModelInfo("m"), lambda message: message.parts[0].text.encode())
    first = user("Go")
    transcripts.encode((first, said(Text(text="old")), user("a")))
    assert transcripts.encode((first, said(Text(text="new")), user("b"))).encoded == [b"Go", b"new", b"b"]
    assert transcripts.encode((first,)).encoded == [b"Go"]


def test_a_session_that_has_ended_is_forgotten():
    transcripts = HistoryEncoder(ModelInfo("m"), lambda _: b"")
    history = (user("Go"), said(Text(text="Done.")), user("Thanks."))
    transcripts.encode(history)
    last = weakref.ref(history[-1])
    del history
    gc.collect()
    assert last() is None
