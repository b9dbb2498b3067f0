import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.context.builder import StandardBuilder
from harness.context.context import Context
from harness.llm.adapter import ModelInfo
from harness.llm.estimate import leaves, message_tokens
from harness.llm.types import (
    Answer,
    AssistantMessage,
    Call,
    PictureContent,
    Response,
    Text,
    Thinking,
    Usage,
    UserMessage,
)

BUILDER = StandardBuilder()
SMALL = ModelInfo("test:small", context_window=8000)
SEQ = Text(text="\n".join(map(str, range(3000))))
SIGNED = Thinking(text="Hm.", replay={"signature": "s"})
PICTURE = PictureContent(media_type="image/png", data=b"x" * 100, width=10, height=10)


def context_of(*turns, task="Count."):
    """Each turn is a list of results, and each result a tuple of content."""
    context = Context()
    context.frame(SMALL.name, "Be brief.", ())
    context.task = task
    context.append(UserMessage(parts=(Text(text=task),)))
    for number, results in enumerate(turns):
        calls = [Call(id=f"c{number}_{n}", name="Bash", arguments="{}") for n in range(len(results))]
        context.append(AssistantMessage(parts=(Thinking(text="Hm."), *calls), model=SMALL.name))
        pairs = zip(calls, results, strict=True)
        context.append(UserMessage(parts=tuple(Answer(call_id=c.id, content=r) for c, r in pairs)))
    return context


def actions(draft):
    return {(change.action, change.what): change.count for change in draft.report}


def test_one_turn_that_is_larger_than_the_window_is_cut_and_keeps_both_ends():
    context = context_of([(SEQ,)] * 10)
    assert BUILDER.review(context, SMALL) == ["window"]

    draft = BUILDER.draft(context, SMALL, "window", 0)

    assert draft.summary_request is None
    assert actions(draft) == {("omitted", "thinking blocks"): 1, ("truncated", "texts and results"): 10}
    assert message_tokens(draft.messages) < 4500
    text = draft.messages[-1].parts[0].content[0].text
    assert text.startswith("0\n1\n")
    assert text.endswith("2998\n2999")


def test_old_turns_become_a_summary_after_the_task_and_running_calls_are_listed():
    context = context_of(*[[(Text(text=f"result {n} " * 60),)] for n in range(40)])

    draft = BUILDER.draft(context, SMALL, "window", 0)
    messages = draft.finish("Forty were counted.", ["Bash call c1: make"])

    assert "result 0" in draft.summary_request.messages[0].parts[0].text
    assert message_tokens(draft.summary_request.messages) < 8000
    assert messages[0].parts[0].text == "Count."
    assert "Forty were counted." in messages[0].parts[1].text
    assert messages[-1].parts[0] == context.messages[-1].parts[0]
    assert "make" in messages[-1].parts[-1].text


def test_what_the_user_just_said_is_never_cut_but_later_it_may_be():
    context = context_of(task="word " * 20_000)
    context.unread = [context.task]
    assert BUILDER.draft(context, SMALL, "overflow", 0) is None

    context.unread = ["Never mind."]
    context.append(UserMessage(parts=(Text(text="Never mind."),)))
    assert message_tokens(BUILDER.draft(context, SMALL, "overflow", 0).messages) < 4500


def test_the_providers_count_overrules_the_estimate():
    context = context_of([(Text(text="short"),)])
    assert BUILDER.review(context, SMALL) == []
    context.answered(Response(message=AssistantMessage(parts=(), model="m"), usage=Usage(input_tokens=7000)))
    assert BUILDER.review(context, SMALL) == ["window"]


def test_too_many_pictures_leaves_the_newest():
    context = context_of(*[[(PICTURE,)]] * 91)
    assert BUILDER.review(context, ModelInfo("test:large")) == ["many_pictures"]

    draft = BUILDER.draft(context, SMALL, "many_pictures", 0)

    assert actions(draft)["omitted", "pictures"] == 69
    assert draft.messages[-1].parts[0].content == (PICTURE,)


content = st.one_of(st.just(PICTURE), st.integers(1, 30_000).map(lambda size: Text(text="9 " * size)))
histories = st.lists(st.lists(st.tuples(content), min_size=1, max_size=4), min_size=1, max_size=12)


@given(histories, st.sampled_from(["overflow", "frame", "many_pictures", "pictures_refused"]))
def test_every_reset_keeps_calls_paired_with_answers_and_no_thinking(turns, cause):
    draft = BUILDER.draft(context_of(*turns), SMALL, cause, 0)
    if draft is None:
        assert cause == "overflow"
        return
    messages = draft.finish("Summary.", [])

    assert isinstance(messages[0], UserMessage)
    assert not any(isinstance(leaf, Thinking) for leaf in leaves(messages))
    for asked, answered in zip(messages[1::2], messages[2::2], strict=True):
        assert [call.id for call in asked.calls] == [part.call_id for part in answered.parts]
    if cause == "overflow":
        assert message_tokens(messages) < 0.8 * 8000


def thought_hard(*parts):
    """A context whose last reply took most of the window, though little of that shows."""
    context = context_of([(Text(text="short"),)], task="Keep this rule. " * 100)
    usage = Usage(input_tokens=600, output_tokens=7000)
    context.answered(Response(message=AssistantMessage(parts=parts, model=SMALL.name), usage=usage))
    context.append(UserMessage(parts=(Text(text="Go on."),)))
    return context


@pytest.mark.parametrize("part", [Text(text="Yes."), SIGNED], ids=["never shown", "the whole reply"])
def test_thinking_that_is_not_sent_back_takes_no_room(part):
    assert BUILDER.review(thought_hard(part), SMALL) == []


@pytest.mark.parametrize("cause", ["filling", "window", "overflow"])
def test_a_window_full_of_hidden_thinking_loses_only_that(cause):
    context = thought_hard(SIGNED, Text(text="Yes."))
    assert BUILDER.review(context, SMALL) == ["window"]
    draft = BUILDER.draft(context, SMALL, cause, 0)
    assert (actions(draft), draft.summary_request) == ({("omitted", "thinking blocks"): 2}, None)
