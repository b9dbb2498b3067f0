import pytest

from harness.agent.events import Broadcast, SlowSubscriberError
from harness.session.events import Streamed, UserSaid

PROGRESS, STORED = Streamed(at=0, kind="text", text="a"), UserSaid(at=0, id="1", text="Hi")


async def test_a_slow_subscriber_misses_progress_but_no_stored_event():
    broadcast = Broadcast(None)
    subscription = broadcast.subscribe()
    for event in [PROGRESS] * 30_000 + [STORED]:
        broadcast(event)
    broadcast.end()

    assert [event async for event in subscription] == [PROGRESS] * 10_000 + [STORED]


async def test_one_that_falls_too_far_behind_gets_what_waited_and_then_an_error():
    observed = []
    broadcast = Broadcast(observed.append)
    subscription = broadcast.subscribe()
    for _ in range(20_005):
        broadcast(STORED)
    broadcast.end()

    assert [await anext(subscription) for _ in range(20_000)] == [STORED] * 20_000
    with pytest.raises(SlowSubscriberError):
        await anext(subscription)
    assert len(observed) == 20_005
