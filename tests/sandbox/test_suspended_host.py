"""A host that is suspended keeps its sandbox. One that has died does not."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest

from sandbox_agent.server.lease import RETURN_SECONDS, SILENT_HOST_SECONDS, HostTracker, Lease
from sandbox_agent.wire import sandbox_pb2 as wire
from tests.sandbox.engine import containers, docker, until
from tests.transport.clock import run_virtually


def hello(host="a", heartbeat=10):
    return wire.Hello(host_id=host, heartbeat_seconds=heartbeat)


async def visit(hosts, silent_for, **options):
    visiting = hosts.arrive(hello(**options))
    await asyncio.sleep(1000)
    visiting.heard()
    await asyncio.sleep(silent_for)
    hosts.leave(visiting)


async def killed(hosts):
    await visit(hosts, silent_for=10)


async def never_back(hosts):
    await visit(hosts, silent_for=60)


async def sends_no_heartbeats(hosts):
    await visit(hosts, silent_for=60, heartbeat=0)


async def back_and_then_gone(hosts):
    await visit(hosts, silent_for=60)
    await asyncio.sleep(8 * 3600)
    await visit(hosts, silent_for=0)


async def another_host_comes_and_goes(hosts):
    await visit(hosts, silent_for=60)
    await visit(hosts, silent_for=0, host="b")


async def old_connection_is_dropped_last(hosts):
    old = hosts.arrive(hello())
    await visit(hosts, silent_for=0)
    hosts.leave(old)


@pytest.mark.parametrize(
    ("story", "seconds_left"),
    [
        (killed, 5),
        (never_back, SILENT_HOST_SECONDS + 5),
        (sends_no_heartbeats, 5),
        (back_and_then_gone, 5),
        (another_host_comes_and_goes, SILENT_HOST_SECONDS - 1000 + 5),
        (old_connection_is_dropped_last, 5),
    ],
)
def test_when_the_lease_ends(story, seconds_left):
    async def main():
        clock, lease = asyncio.get_running_loop().time, Lease(5)
        await story(HostTracker(lease))
        assert not lease.expired.is_set()
        ended = clock()
        await lease.expired.wait()
        return clock() - ended

    assert run_virtually(main()) == pytest.approx(seconds_left)


@pytest.mark.parametrize(
    ("story", "seconds_left"),
    [
        (killed, RETURN_SECONDS),
        (never_back, SILENT_HOST_SECONDS),
        (back_and_then_gone, RETURN_SECONDS),
        (old_connection_is_dropped_last, RETURN_SECONDS),
    ],
)
def test_when_a_host_loses_what_it_owns(story, seconds_left):
    async def main():
        clock, gone = asyncio.get_running_loop().time, asyncio.Queue()
        await story(HostTracker(Lease(5), gone.put_nowait))
        ended = clock()
        assert await gone.get() == "a"
        return clock() - ended

    assert run_virtually(main()) == pytest.approx(seconds_left)


HOST = """
import asyncio, sys
from harness.sandbox import Sandbox

async def main(image, label, route):
    async with Sandbox.open(image, labels={"farhand.test": label}, lease=1, route=route) as box:
        running = asyncio.create_task(box.run("sleep 5; echo checked"))
        await box.run("true")
        print(box.id, flush=True)
        print((await running).stdout.decode(), end="")

asyncio.run(main(*sys.argv[1:]))
"""
LONGER_THAN_KEEPALIVE_AND_LEASE = 75


@pytest.mark.slow
async def test_a_command_gets_its_result_after_a_suspension_longer_than_the_lease(busybox, own_labels):
    async def suspend(route, both_sides):
        arguments = [busybox, own_labels["farhand.test"], route]
        host = await asyncio.create_subprocess_exec(
            sys.executable, "-c", HOST, *arguments, stdout=subprocess.PIPE, start_new_session=True
        )
        name = f"farhand-{(await host.stdout.readline()).decode().strip()}"
        os.kill(host.pid, signal.SIGSTOP)
        try:
            if both_sides:
                await asyncio.to_thread(docker, "pause", name)
            await asyncio.sleep(LONGER_THAN_KEEPALIVE_AND_LEASE)
            if both_sides:
                await asyncio.to_thread(docker, "unpause", name)
                await asyncio.sleep(8)  # The sandbox wakes first, and its command and lease run out.
        finally:
            os.kill(host.pid, signal.SIGCONT)
        return (await host.communicate())[0], host.returncode

    ways = [suspend(route, both_sides) for route in ("direct", "tunnel") for both_sides in (False, True)]
    assert await asyncio.gather(*ways) == [(b"checked\n", 0)] * 4
    await until(lambda: not containers(own_labels))
