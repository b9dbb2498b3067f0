import asyncio
import sys

import pytest

from harness import SandboxPool, UsageError
from harness.images import ImageError
from harness.sandbox import list_sandboxes, remove_sandbox
from harness.sandbox.engines.docker.daemon import Daemon


async def test_each_sandbox_is_prepared_handed_out_once_and_gone_with_the_pool(own_labels):
    async def prepare(box):
        await box.run("echo prepared > /tmp/log")

    async def use():
        async with pool.take() as box:
            return box.id, (await box.run("cat /tmp/log; echo used >> /tmp/log")).stdout

    async with SandboxPool(size=2, prepare=prepare, labels=own_labels) as pool:
        assert pool.ready == 2
        ids, logs = zip(*await asyncio.gather(use(), use(), use()), strict=True)
        assert (len(set(ids)), set(logs)) == (3, {b"prepared\n"})
        assert (await pool.take()).spec.lease == 600
        await pool.fill()
        assert len(await list_sandboxes(labels=own_labels)) == 3
        await pool.take()
        await asyncio.sleep(0.05)  # So that the pool closes with a start under way.
    assert await list_sandboxes(labels=own_labels) == []
    with pytest.raises(UsageError, match="not open"):
        await pool.take()


async def test_at_its_limit_a_taker_waits_for_a_release_or_for_the_end(own_labels):
    async with SandboxPool(size=1, limit=1, labels=own_labels) as pool:
        first = await pool.take()
        takers = [asyncio.ensure_future(pool.take()) for _ in range(2)]
        await pool.fill()
        assert [info.id for info in await list_sandboxes(labels=own_labels)] == [first.id]
        await pool.release(first)
        [served], [waiting] = await asyncio.wait(takers, return_when=asyncio.FIRST_COMPLETED)
        assert [info.id for info in await list_sandboxes(labels=own_labels)] == [served.result().id]
    with pytest.raises(UsageError, match="not open"):
        await waiting


async def test_a_sandbox_that_died_while_it_waited_is_not_handed_out(own_labels):
    async with SandboxPool(size=1, labels=own_labels) as pool:
        [dead] = await list_sandboxes(labels=own_labels)
        await remove_sandbox(dead.id)
        async with pool.take() as box:
            assert box.id != dead.id
            assert (await box.run("echo ok")).stdout == b"ok\n"


async def test_a_pool_that_cannot_start_says_why():
    with pytest.raises(ImageError, match="not on this engine"):
        async with SandboxPool("farhand-workspace:000000000000"):
            pass


async def test_a_failed_start_reaches_one_taker_and_is_not_repeated_unasked():
    starts = 0

    async def prepare(box):
        nonlocal starts
        starts += 1
        if starts in (2, 3):
            raise RuntimeError(f"start {starts}")

    async with SandboxPool(engine="host", size=1, prepare=prepare) as pool:
        await pool.take()
        for start in (2, 3):
            with pytest.raises(RuntimeError, match=f"start {start}"):
                await pool.take()
        await asyncio.sleep(0.3)  # Long enough for a start that should not happen.
        assert starts == 3
        await pool.take()
        await pool.fill()
        assert (starts, pool.ready) == (5, 1)


@pytest.mark.slow
async def test_waiting_sandboxes_end_soon_after_their_process_is_killed(own_labels):
    program = f"""
import asyncio, harness
async def main():
    async with harness.SandboxPool(size=2, labels={own_labels}):
        print("full", flush=True)
        await asyncio.sleep(300)
asyncio.run(main())
"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, stdout=-1)
    try:
        assert await process.stdout.readline() == b"full\n"
        boxes = await list_sandboxes(labels=own_labels)
    finally:
        process.kill()
        await process.wait()

    def removed(api, box):
        api.wait(f"farhand-{box.id}", timeout=30, condition="removed")

    await asyncio.gather(*(Daemon.find().call(removed, box) for box in boxes))
    assert (len(boxes), await list_sandboxes(labels=own_labels)) == (2, [])
