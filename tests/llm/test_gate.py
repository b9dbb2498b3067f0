import time

import anyio

from harness.llm import RateGate
from harness.testing.servers import HttpFault
from tests.llm.histories import ask


async def test_one_rate_limit_holds_back_every_adapter_on_the_gate(serve):
    gate, limited, times = RateGate(), anyio.Event(), []

    def script(_):
        times.append(time.monotonic())
        return HttpFault(429, retry_after=0.3) if len(times) == 1 else "Ok."

    _, first = await serve("openai-chat", script, gate=gate)
    _, second = await serve("openai", script, gate=gate)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: ask(first, progress=lambda _: limited.set()))
        await limited.wait()
        await ask(second)
    assert min(times[1:]) - times[0] >= 0.3


async def test_a_crowd_on_a_narrow_allowance_all_gets_through(serve):
    busy = 0

    async def three_at_a_time(_):
        nonlocal busy
        if busy == 3:
            return HttpFault(429, retry_after=0.03)
        busy += 1
        await anyio.sleep(0.02)
        busy -= 1
        return "Ok."

    server, adapter = await serve("openai-chat", three_at_a_time)
    async with anyio.create_task_group() as tasks:
        for _ in range(60):
            tasks.start_soon(ask, adapter)
    assert 60 < len(server.requests) < 240


async def test_the_gate_narrows_by_half_and_widens_again():
    gate = RateGate()

    async def most_at_once(then=lambda: None):
        inside = []

        async def hold():
            async with gate.place():
                inside.append(1)
                await leave.wait()

        leave = anyio.Event()
        async with anyio.create_task_group() as tasks:
            for _ in range(16):
                tasks.start_soon(hold)
            await anyio.wait_all_tasks_blocked()
            most = len(inside)
            then()
            leave.set()
        return most

    assert await most_at_once(then=lambda: gate.limited(0)) == 16
    assert await most_at_once() == 8
    for _ in range(8):
        gate.succeeded()
    assert await most_at_once() == 10
