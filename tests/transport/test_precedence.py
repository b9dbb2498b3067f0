import asyncio
from types import SimpleNamespace

import pytest

from sandbox_agent import precedence
from sandbox_agent.bulk import chunks
from sandbox_agent.channel import Channel
from sandbox_agent.wire import sandbox_pb2 as wire
from tests.transport.clock import run_virtually


@pytest.fixture
def timed(monkeypatch):
    """Gives the virtual seconds that a coroutine takes."""

    async def scenario(work):
        loop = asyncio.get_running_loop()
        monkeypatch.setattr(precedence, "time", SimpleNamespace(monotonic=loop.time))
        monkeypatch.setattr(precedence, "_pause_end", -1.0)
        await work
        return loop.time()

    return lambda work: run_virtually(scenario(work))


@pytest.mark.parametrize(("size", "pauses"), [(100, 0), (precedence.BULK_BYTES, 2)])
def test_only_bulk_data_waits_for_an_operation_to_enter_or_leave_a_channel(timed, size, pauses):
    async def pass_through():
        channel = Channel()
        channel.append(bytes(size))
        precedence.claim()
        await channel.write(b"more")
        channel.end()
        await asyncio.sleep(1)
        precedence.claim()
        sent = [request.chunk.data async for request in chunks(channel, size, wire.FeedRequest)]
        assert sent == [b"more", b""]

    assert timed(pass_through()) == pytest.approx(1 + pauses * precedence.PAUSE_SECONDS)


def test_endless_operations_leave_bulk_data_half_of_the_time(timed):
    async def move_for_a_second():
        for _ in range(1000):
            precedence.claim()
            await precedence.give_way(precedence.BULK_BYTES)
            await asyncio.sleep(0.001)

    assert 1.7 < timed(move_for_a_second()) < 2.01
