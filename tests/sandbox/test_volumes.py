"""What an image's `VOLUME` holds is the sandbox's own: it is in a snapshot, and it goes with the sandbox."""

import asyncio

import pytest

from harness.images import cache
from harness.images.progress import silent
from harness.proxy import watchdog
from harness.sandbox import prune_sandboxes, remove_snapshot
from harness.sandbox.engines.docker.config import snapshot_lock
from tests.sandbox import volumes
from tests.sandbox.engine import container, docker, inspect, until


@pytest.mark.parametrize("stopped", [False, pytest.param(True, marks=pytest.mark.slow)])
async def test_a_snapshot_keeps_owners_modes_links_and_deletions(tmp_path, own_labels, stopped):
    await volumes.check_snapshot_keeps_volumes(tmp_path, stopped=stopped, labels=own_labels)


@pytest.mark.slow
async def test_a_volume_that_the_user_mounted_stays_out_of_a_snapshot(new_box, own_labels):
    name = f"farhand-test-{own_labels['farhand.test']}"
    box = await new_box(volumes.image(), engine_options={"host_config": {"Binds": [f"{name}:/empty"]}})
    await box.write_file("/empty/theirs", "")
    snapshot = await box.snapshot()
    await box.destroy()
    try:
        assert docker("run", "--rm", "--network=none", snapshot, "ls", "/empty") == ""
    finally:
        await remove_snapshot(snapshot)
        docker("volume", "rm", name)


@pytest.mark.slow
async def test_no_ending_leaves_a_volume_behind(new_box, own_labels):
    destroyed, stopped, expired = await asyncio.gather(*(new_box(volumes.image()) for _ in range(3)))
    pruned = await new_box(volumes.image(), keep=True)
    mounts = [
        mount for box in (destroyed, stopped, expired, pruned) for mount in inspect(container(box))["Mounts"]
    ]
    made = {mount["Name"] for mount in mounts if mount["Type"] == "volume" and mount["RW"]}
    assert len(made) == 4 * len(volumes.VOLUMES)
    expired.set_lease(0.01)
    await asyncio.gather(destroyed.destroy(), stopped.stop(), expired.detach(), pruned.stop())
    await prune_sandboxes(labels=own_labels)
    await until(lambda: made.isdisjoint(docker("volume", "ls", "-q").split()))


async def test_a_call_outlasts_a_long_pause_for_a_snapshot(new_box, busybox, monkeypatch):
    box = await new_box(busybox)
    ticks = asyncio.Queue()
    box.operations.silence_listeners.add(ticks.put_nowait)
    with cache.exclusive(snapshot_lock(container(box)), silent):
        await asyncio.to_thread(docker, "pause", container(box))
        running = asyncio.create_task(box.run("echo ok"))
        with monkeypatch.context() as hurried:
            hurried.setattr(watchdog, "TICK_SECONDS", 0.001)
            for _ in range(100):
                assert not (await ticks.get()).is_too_long
        await asyncio.to_thread(docker, "unpause", container(box))
    assert (await running).stdout == b"ok\n"
