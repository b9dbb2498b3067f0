"""What must hold of sessions that are long enough to shrink, and of their cap on cost."""

import json
from collections import Counter

import pytest

from harness.coordinator.state import State
from harness.llm.estimate import leaves
from harness.llm.types import Text, Thinking
from harness.session.items import CallEnded, ContextReset, CostRecorded, Responded, RunEnded, TurnStarted
from tests.simulation.provider import NOTE
from tests.simulation.test_crashes import play, stored
from tests.sizes import size


def texts(messages):
    return [leaf.text for leaf in leaves(messages) if isinstance(leaf, Text)]


def check_resets_keep_what_they_must(world):
    state, shown = State(), []
    for item in world.history:
        before = texts(state.context.messages) if isinstance(item, ContextReset) else []
        state.apply(item)
        if isinstance(item, TurnStarted):
            shown += [text for text in texts(state.context.messages[-1:]) if text.startswith("message-")]
        if not isinstance(item, ContextReset):
            continue
        after = texts(state.context.messages)
        assert not any(isinstance(leaf, Thinking) for leaf in leaves(state.context.messages))
        assert all(f"call {call_id}:" in after[-1] for call_id in state.running), (
            "a running call is not listed"
        )
        if item.cause != "history_refused":
            assert [text for text in after if text.startswith("message-")] == shown, (
                "the user's words changed"
            )
        if item.cause in ("cost", "filling"):
            for number in NOTE.findall("".join(set(after) - set(before))):
                assert state.context.outputs.texts[int(number) - 1] in before, "a note names another output"


def check_dropped_output_can_be_read(world):
    ends = {item.call_id: item for item in stored(world, CallEnded)}
    outputs = State.of(world.history).context.outputs.texts
    for item in stored(world, Responded):
        for call in item.response.message.calls:
            if call.name == "ReadOutput":
                assert ends[call.id].content == (
                    Text(text=outputs[json.loads(call.arguments)["number"] - 1]),
                )


def play_long(seed, crash_at=None):
    world = play(seed, crash_at, long=True)
    check_resets_keep_what_they_must(world)
    check_dropped_output_can_be_read(world)
    return world


def test_long_sessions_shrink_in_every_way_and_keep_the_invariants():
    worlds = [play_long(seed) for seed in range(10)]

    resets = [reset for world in worlds for reset in stored(world, ContextReset)]
    kinds = {(reset.cause, change.what) for reset in resets for change in reset.report}
    assert kinds >= {
        (cause, what) for cause in ("cost", "filling") for what in ("old tool outputs", "messages")
    }
    assert sum(world.model.turns_beside_a_summary for world in worlds)
    assert any(
        status.title.startswith("output")
        for w in worlds
        for r in stored(w, Responded)
        for status in r.statuses
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(size(3, 6)))
def test_a_crash_at_each_boundary_around_a_summary_or_a_reset(seed):
    for boundary in play_long(seed).boundaries_of_resets[:60]:
        assert play_long(seed, boundary).crashes


def check_the_cap(seed):
    cap = [0.02, 0.1, 0.4][seed % 3]
    world = play(seed, long=True, cap=cap)
    paid = world.model.paid

    assert State.of(world.history).spent.cost == pytest.approx(paid), (
        "something paid for is not in the history"
    )
    for life, before in world.model.paid_at_each_attempt:
        assert before - world.paid_before_life[life] < cap, "an attempt began past the cap"
    return world


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, size(30, 100)), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_no_attempt_begins_past_the_cap_and_all_are_counted(seeds):
    """So a run passes its cap by at most the attempts in flight: one for a turn, and one for a summary."""
    worlds = [check_the_cap(seed) for seed in seeds]

    assert {item.purpose for world in worlds for item in stored(world, CostRecorded)} == {"turn", "summary"}
    assert Counter(item.status for world in worlds for item in stored(world, RunEnded))[
        "out_of_budget"
    ] > len(worlds)
