"""Memory and descriptors stay flat on both sides, however many commands run and however much they print."""

import gc
import os
from pathlib import Path

import pytest

from tests.commands.probes import agent_usage, in_parallel, memory_in
from tests.sizes import size

pytestmark = pytest.mark.slow


def host_usage():
    gc.collect()
    return (*memory_in(Path("/proc/self/status").read_text()), len(os.listdir("/proc/self/fd")))


@pytest.mark.timeout(900)
async def test_thousands_of_commands(new_box):
    box = await new_box()

    async def one(number):
        assert (await box.run(f"echo {number}")).stdout == b"%d\n" % number

    await in_parallel(2000, 32, one)
    before = await agent_usage(box), host_usage()
    await in_parallel(size(8000, 50_000), 32, one)
    after = await agent_usage(box), host_usage()
    print("agent and host (MiB, peak MiB, descriptors):", before, after)
    for (memory, _, descriptors), (memory_after, _, descriptors_after) in zip(before, after, strict=True):
        assert memory_after < memory + 2
        assert descriptors_after <= descriptors + 6


@pytest.mark.parametrize("streamed", [False, True], ids=["captured", "streamed"])
async def test_a_gibibyte_of_output(new_box, route, streamed):
    box = await new_box(route=route)
    Path("/proc/self/clear_refs").write_text("5")  # Forget this process's earlier peak.
    before = await agent_usage(box), host_usage()
    script = f"head -c {1 << 30} /dev/zero"
    if streamed:
        async with box.start(script) as process:
            assert sum([len(chunk) async for chunk in process.stdout]) == 1 << 30
    else:
        done = await box.run(script)
        assert len(done.stdout) + done.stdout_dropped == 1 << 30
    after = await agent_usage(box), host_usage()
    rises = [peak - memory for (memory, _, _), (_, peak, _) in zip(before, after, strict=True)]
    print("agent and host rose by (MiB):", rises)
    assert max(rises) < 64
