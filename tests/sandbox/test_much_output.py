"""Many commands that print a lot at once leave the sandbox alive, and each gets all of its output."""

import asyncio
import hashlib

import pytest

from harness.sandbox.commands import DEFAULT_MAX_OUTPUT

SIZE = 17_000_000


def printed(number, size=SIZE):
    line = b"%d abcdefghijklmnopqrstuvwxyz\n" % number
    return (line * (size // len(line) + 1))[:size]


def printing(number, count, size=SIZE):
    """No command ends before all have printed, so the agent holds all of their output at once."""
    script = f"yes {number} abcdefghijklmnopqrstuvwxyz | head -c {size}; touch done-{number}"
    return f"{script}; until [ $(ls done-* | wc -l) = {count} ]; do sleep {count / 100}; done"


async def flood(box, count, size=SIZE, named=False):
    async def one(number):
        done = await box.run(printing(number, count, size), id=f"job-{number}" if named else None)
        whole, half = printed(number, size), DEFAULT_MAX_OUTPUT // 2
        kept = whole[:half] + whole[half:][-half:]
        return (
            done.exit_code,
            done.out_of_memory,
            done.stdout == kept,
            done.stdout_dropped == size - len(kept),
        )

    assert set(await asyncio.gather(*map(one, range(count)))) == {(0, False, True, True)}


async def test_more_output_than_the_sandbox_has_memory(new_box, busybox):
    await flood(await new_box(busybox, memory="64m"), 8, size=9_000_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"route": "direct"}, {"route": "tunnel"}, {"read_only": True}],
    ids=["direct", "tunnel", "read-only"],
)
async def test_twenty_floods_in_a_small_sandbox(new_box, busybox, options):
    await flood(await new_box(busybox, memory="256m", **options), 20, named="read_only" in options)


@pytest.mark.slow
async def test_a_hundred_and_fifty_floods_at_the_default_memory(new_box, busybox):
    await flood(await new_box(busybox), 150)


@pytest.mark.slow
async def test_streams_that_nobody_reads_yet_share_one_budget(new_box, busybox):
    box = await new_box(busybox, memory="64m")
    count, size = 8, 25_000_000  # More than the host reads ahead, by a whole window.
    processes = [
        await box.start(f"yes {n} abcdefghijklmnopqrstuvwxyz | head -c {size}") for n in range(count)
    ]
    for number, process in enumerate(processes):
        digest = hashlib.md5()
        async for chunk in process.stdout:
            digest.update(chunk)
        assert digest.digest() == hashlib.md5(printed(number, size)).digest()
        assert not (await process.wait()).out_of_memory


async def test_with_no_disk_the_output_is_cut_and_says_so(new_box, busybox):
    box = await new_box(busybox, memory="64m", read_only=True, workdir="/tmp/work")
    done = await box.run(printing(0, 1, 12_000_000))
    assert done.stdout_dropped + len(done.stdout) == 12_000_000
    assert (done.stdout[:30_000], done.stdout[-30_000:]) == (
        printed(0, 30_000),
        printed(0, 12_000_000)[-30_000:],
    )
