"""What must hold however a session is crashed, cut off, restarted and steered."""

import itertools
from collections import Counter

import pytest

from harness.context.size import leaves
from harness.coordinator.state import State
from harness.llm.types import Answer, AssistantMessage, Text, UserMessage
from harness.session.items import Accepted, CallEnded, ContextReset, OperationEnded, Responded
from sandbox_agent.wire import sandbox_pb2 as wire
from tests.simulation.world import World
from tests.transport.clock import run_virtually


def stored(world, kind):
    return [item for item in world.history if isinstance(item, kind)]


def check_at_most_once(world):
    assert max(world.runs.values(), default=0) <= 1, "an operation ran twice"
    assert not world.uncommitted_runs, "an operation ran before it was committed"
    assert not world.left_running, "an operation outlived the session"


def check_no_result_is_lost(world):
    statuses = [status for item in stored(world, Responded) for status in item.statuses]
    ends = {item.call_id: item for item in stored(world, CallEnded)}
    assert sorted(item.call_id for item in stored(world, CallEnded)) == sorted(s.call_id for s in statuses)
    updates = {
        u.id: u for u in (wire.Update.FromString(item.update) for item in stored(world, OperationEnded))
    }
    was_told_to_cancel = any(item.input.kind in ("stop", "cancel_call") for item in stored(world, Accepted))
    for status in statuses:
        for operation in map(wire.Operation.FromString, status.operations):
            name = operation.command.script
            match updates[operation.id].result.failure.kind:
                case wire.FAILURE_KIND_UNSPECIFIED:
                    assert f"began:{name};ended:{name};" in ends[status.call_id].content[0].text
                case wire.FAILURE_KIND_INTERRUPTED:
                    assert operation.boot_id in world.ended_boots, "interrupted, though its sandbox lived"
                case wire.FAILURE_KIND_CANCELLED:
                    assert was_told_to_cancel or world.model_failed or world.cap, "cancelled for no reason"
                case kind:
                    raise AssertionError(f"a result was lost: {wire.FailureKind.Name(kind)}")


def check_the_model_saw_it_all_once(world):
    accepted = Counter(item.input.id for item in stored(world, Accepted))
    assert all(accepted[said.id] == 1 for said in world.said), "an input was lost or accepted twice"

    # With its resets taken out, the history folds to all that was ever put before the model.
    state = State.of(item for item in world.history if not isinstance(item, ContextReset))
    assert not any((state.running, state.unanswered, state.user_spoke, state.awaiting_response))
    shown = list(leaves(state.context.messages))
    for said in world.said:
        assert shown.count(Text(text=said.text)) == 1
    for end in stored(world, CallEnded):
        assert end.content[0] in shown, "a result never reached the model"
    if not stored(world, ContextReset):
        assert list(world.requests[-1][0].messages) == state.context.messages[:-1]


def check_requests_are_valid(world):
    for request, _ in world.requests:
        messages = request.messages
        assert isinstance(messages[0], UserMessage)
        assert isinstance(messages[-1], UserMessage)
        ids = [
            call.id for message in messages if isinstance(message, AssistantMessage) for call in message.calls
        ]
        assert all(ids)
        assert len(set(ids)) == len(ids)
        for before, message in zip([None, *messages], messages, strict=False):
            owed = [call.id for call in before.calls] if isinstance(before, AssistantMessage) else []
            assert [part.call_id for part in message.parts if isinstance(part, Answer)] == owed
            assert all(isinstance(part, Answer) for part in message.parts[: len(owed)])
            assert message.parts or isinstance(message, AssistantMessage)


def check_each_request_extends_the_last(world):
    for (before, since), (after, until) in itertools.pairwise(world.requests):
        if not any(isinstance(item, ContextReset) for item in world.history[since:until]):
            assert after.tools == before.tools
            assert after.messages[: len(before.messages)] == before.messages, "a request changed the past"


def check_each_request_is_the_fold_of_what_was_stored(world):
    state, folded = State(), 0
    for request, length in world.requests:
        for item in world.history[folded:length]:
            state.apply(item)
        folded = length
        assert (request.tools, list(request.messages)) == (state.context.tools, state.context.messages)
    assert State.of(world.history).spent.cost <= world.model.paid + 1e-9, "something was counted twice"


CHECKS = (
    check_at_most_once,
    check_no_result_is_lost,
    check_the_model_saw_it_all_once,
    check_requests_are_valid,
    check_each_request_extends_the_last,
    check_each_request_is_the_fold_of_what_was_stored,
)


def play(seed, crash_at=None, **kind):
    try:
        world = run_virtually(World(seed, crash_at, **kind).play())
        for check in CHECKS:
            check(world)
    except Exception as error:
        error.add_note(f"To see it again: play({seed}, {crash_at}, **{kind})")
        raise
    return world


def sweep(first_seed, schedules):
    """For seed after seed, crash the host at each of its boundaries in turn."""
    played = 0
    for seed in itertools.count(first_seed):
        for boundary in range(1, play(seed).boundaries + 1):
            assert play(seed, boundary).crashes
            played += 1
        if played >= schedules:
            return


def test_a_schedule_repeats_exactly():
    first, second = ([(item.kind, item.at) for item in play(3, 9).history] for _ in range(2))
    assert first == second


def test_many_worlds():
    for seed in range(150):
        play(seed)


def test_a_crash_at_every_boundary():
    sweep(first_seed=0, schedules=300)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(1, 5))
def test_a_crash_at_every_boundary_of_ten_thousand_schedules(part):
    sweep(first_seed=1000 * part, schedules=2500)
