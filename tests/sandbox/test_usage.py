"""What a sandbox uses, and how long it may live."""

import asyncio
import time

import pytest

from harness import Agent, SandboxPool, SandboxSpec
from harness.errors import UsageError
from harness.sandbox import Sandbox, SandboxLostError
from harness.sandbox.ticket import Ticket
from harness.testing import ScriptedModel, bash
from sandbox_agent.operations.usage import cgroup_usage
from sandbox_agent.wire import sandbox_pb2 as wire

HOG = """
import asyncio
import time
held = b"x" * (100 << 20)
while time.process_time() < 0.2: pass
print(flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("options", [{"memory": "512m", "processes": 99, "cpus": 0.9}, {"engine": "host"}])
async def test_usage_follows_what_commands_take(new_box, options):
    box = await new_box(**options)
    before = await box.usage()
    async with box.start(["python3", "-c", HOG]) as hog:
        await anext(aiter(hog.stdout))
        after = await box.usage()
    assert after.memory - before.memory > 90 << 20
    assert after.cpu_seconds - before.cpu_seconds > 0.15
    assert after.processes > 1
    assert after.disk_used > 0 < after.disk_free
    if "memory" in options:
        assert (after.memory_limit, after.process_limit, after.cpus) == (512 << 20, 99, 0.9)


def test_the_files_of_cgroup_v2_are_read(tmp_path):
    files = {
        "cpu.stat": "usage_usec 2500000\nuser_usec 2000000\nsystem_usec 500000\n",
        "cpu.max": "150000 100000\n",
        "memory.max": "max\n",
        "memory.stat": "anon 4096\nfile 999999\nshmem 1024\n",
        "pids.current": "7\n",
        "pids.max": "max\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert cgroup_usage(str(tmp_path)) == wire.Usage(
        cpu_seconds=2.5, cpus=1.5, memory_bytes=5120, processes=7
    )


async def test_a_lifetime_ends_a_busy_sandbox_and_every_error_says_so(new_box):
    box = await new_box(max_lifetime=600)
    with pytest.raises(UsageError, match="above zero"):
        await box.set_max_lifetime(0)
    await box.set_max_lifetime(0.3)
    with pytest.raises(SandboxLostError, match="it reached its max_lifetime"):
        await box.run("sleep 900")
    with pytest.raises(SandboxLostError, match="it reached its max_lifetime"):
        await Sandbox.attach(box.ticket)


@pytest.mark.slow
async def test_a_kept_sandbox_gets_its_whole_lifetime_at_each_start(new_box):
    box = await new_box(max_lifetime=4, keep=True)
    with pytest.raises(SandboxLostError, match="max_lifetime"):
        await box.run("touch /kept; sleep 900")
    async with Sandbox.attach(box.ticket, restart=True) as again:
        await again.stat("/kept")
        with pytest.raises(SandboxLostError, match="max_lifetime"):
            await again.run("sleep 900")


async def test_a_run_ends_with_its_sandboxs_lifetime_and_its_work_is_saved(project, sessions):
    model = ScriptedModel([bash("echo saved >work.txt; sleep 900", wait=600), "Done."])
    spec = SandboxSpec(engine="host", max_lifetime=600)
    async with Agent(model, workspace=project, sandbox=spec, check="true") as agent:
        box = await agent.start()
        async with box.watch() as changes:
            running = asyncio.create_task(agent.run("Go."))
            async for event in changes:
                if (event.kind, event.path) == ("modified", "work.txt"):
                    break
        await box.set_max_lifetime(0.1)
        ended = await running
        assert (ended.status, ended.check, len(model.requests)) == ("failed", None, 1)
        assert "max_lifetime" in ended.reason
        assert "+saved" in ended.patch
        assert not ended.stale
        assert (await agent.run("Go on.")).check.exit_code == 0
        assert "The sandbox was restarted" in str(model.requests[1])


async def test_a_sandbox_that_ends_sooner_is_not_blamed_on_its_lifetime(new_box):
    box = await new_box(engine="host", max_lifetime=600)
    await box.destroy()
    with pytest.raises(SandboxLostError, match="it was removed"):
        await Sandbox.attach(box.ticket)


async def test_the_time_that_a_sandbox_waited_in_a_pool_is_not_taken_from_its_life():
    async with SandboxPool(SandboxSpec(engine="host", max_lifetime=600), size=1) as pool:
        await pool.fill()
        asked = time.time()
        assert Ticket.decode((await pool.take()).ticket).expires_at >= asked + 600
