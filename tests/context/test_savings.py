"""When shrinking pays, and what it must keep."""

import math
from dataclasses import replace

import pytest

from harness.context.builder import StandardBuilder
from harness.context.context import Context
from harness.context.outputs import READ_OUTPUT
from harness.context.savings import best_saving
from harness.llm.adapter import ModelInfo, Prices
from harness.llm.estimate import leaves, message_tokens
from harness.llm.types import Answer, AssistantMessage, Call, Response, Text, UserMessage

PRICES = Prices(input=3e-6, cache_write=3.75e-6, cache_read=0.3e-6, output=15e-6)
BUILDER = StandardBuilder()


def begin(tools=()):
    context = Context()
    context.frame("m", "Be brief.", tools)
    say(context, "Work.")
    return context


def say(context, text):
    context.said.add(text)
    context.append(UserMessage(parts=(Text(text=text),)))


def turn(context, output_tokens=1000, said_tokens=20, repeat=False):
    number = len(context.outputs.texts)
    content = (Text(text=f"{0 if repeat else number} " + "out " * output_tokens),)
    context.outputs.add(content)
    made = Call(id=f"c{number}", name="Bash", arguments="{}")
    context.append(AssistantMessage(parts=(Text(text="say " * said_tokens), made), model="m"))
    context.append(UserMessage(parts=(Answer(call_id=made.id, content=content),)))


def first_saving(prices=PRICES, context=None, **sizes):
    """The turn at which a reset first pays, and its kind."""
    context = context or begin()
    for number in range(1, 200):
        turn(context, **sizes)
        if saving := best_saving(context, prices):
            return number, saving
    return math.inf, None


def test_output_is_dropped_sooner_the_less_the_cache_saves():
    reads = (3e-6, 0.3e-6, 0.03e-6)
    none, usual, deep = (first_saving(replace(PRICES, cache_read=read)) for read in reads)

    assert none[1] == usual[1] == deep[1] == "drop"
    assert 12 < none[0] < usual[0] < deep[0]
    assert first_saving(replace(PRICES, cache_read=0)) == (math.inf, None)


def test_an_expired_cache_is_no_loss():
    context = begin()
    for _ in range(20):
        turn(context)
    assert best_saving(context, PRICES) is None
    context.cache_age = PRICES.cache_lifetime + 1
    assert best_saving(context, PRICES) == "drop"


def drop(context):
    draft = BUILDER.draft(context, ModelInfo("m", prices=PRICES), "cost", 1)
    context.replace(draft.finish(None, []), draft.tools)


def test_a_drop_leaves_the_stable_prefix_alone_and_names_it_until_the_next_response():
    context = begin()
    first_saving(context=context)
    drop(context)
    (stable,), before = context.stable_prefixes, context.messages
    first_saving(context=context)
    drop(context)

    assert context.messages[:stable] == before[:stable]
    assert context.messages[stable] != before[stable]
    old, new = BUILDER.build(context, "").stable_prefixes
    assert old == stable < new
    context.answered(Response(message=AssistantMessage(parts=(Text(text="Done."),), model="m")))
    assert context.stable_prefixes == (new,)


def test_a_drop_is_not_charged_for_the_prefix_that_stays_in_the_cache():
    cached, uncached = begin(), begin()
    for context in (cached, uncached):
        say(context, "rule " * 20_000)
    cached.replace(cached.messages)
    assert first_saving(context=cached)[0] < first_saving(context=uncached)[0]


def test_even_a_little_old_output_is_dropped_just_after_another_reset():
    context = begin()
    for _ in range(13):
        turn(context)
    context.cache_age = PRICES.cache_lifetime + 1
    assert best_saving(context, PRICES) is None
    context.cache_age = math.inf
    assert best_saving(context, PRICES) == "drop"


def test_output_that_grew_old_while_a_summary_was_written_is_dropped_with_it():
    context = begin()
    first_saving(context=context, output_tokens=10, said_tokens=400)
    draft, length = BUILDER.draft(context, ModelInfo("m", prices=PRICES), "cost", 0), len(context.messages)
    for _ in range(15):
        turn(context)
    before = list(context.messages)
    draft = draft.followed_by(context.messages[length:])
    messages = draft.finish("A summary.", [])

    assert "ReadOutput(number=" in messages[-29].parts[0].content[0].text
    assert draft.tools == (READ_OUTPUT,)
    assert list(messages[-24:]) == before[-24:], "recent output stays whole"
    assert context.messages == before


def test_a_model_that_fetches_outputs_again_keeps_them_longer():
    assert first_saving(repeat=True)[0] > first_saving()[0]


def test_turns_with_little_output_are_summarised():
    assert first_saving(output_tokens=10, said_tokens=400)[1] == "summarise"


def test_the_users_words_are_no_reason_to_summarise():
    context = begin()
    say(context, "rule " * 50_000)
    assert first_saving(context=context, output_tokens=1, said_tokens=1) == (math.inf, None)


def test_nothing_is_dropped_if_a_tool_of_the_users_has_the_name_that_reads_it():
    context = begin((READ_OUTPUT.model_copy(update={"description": "Mine."}),))
    assert first_saving(context=context)[1] == "summarise"


def test_a_full_window_needs_no_summary_if_dropping_output_is_enough():
    context = begin()
    for _ in range(85):
        turn(context)
    draft = BUILDER.draft(context, ModelInfo("m", 100_000), "window", 0)

    assert (draft.summary_request, draft.tools) == (None, (READ_OUTPUT,))
    assert message_tokens(draft.messages) < 50_000


@pytest.mark.parametrize(("count", "words"), [(6, 1500), (900, 4)], ids=["long", "many"])
def test_words_that_alone_fill_the_window_are_cut_and_what_is_left_of_them_stays(count, words):
    context, model = begin(), ModelInfo("m", 8000)
    for number in range(count):
        say(context, f"Rule {number}: " + "word " * words)
        turn(context, 1, 1)
    for _ in range(3):
        context.replace(BUILDER.draft(context, model, "window", 0).finish("A summary.", []))
        assert context.tokens < 0.8 * 8000
        while context.tokens < 0.8 * 8000:
            turn(context, 1, 200)

    texts = [leaf.text for leaf in leaves(context.messages) if isinstance(leaf, Text)]
    assert texts[0] == "Work."
    assert any(text.startswith(f"Rule {count - 1}:") for text in texts)
