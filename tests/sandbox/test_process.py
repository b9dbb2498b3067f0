import asyncio
import hashlib

import pytest

from harness.errors import UsageError
from harness.sandbox import OperationInterruptedError, Sandbox
from harness.sandbox.process import READ_AHEAD
from tests.sandbox.engine import wait_for_file


async def test_a_conversation_over_stdin_and_stdout(routed_box):
    async with routed_box.start(
        "while read line; do echo got $line; done; exit 4", open_stdin=True
    ) as process:
        for word in ("one", "two"):
            await process.write(f"{word}\n")
            assert await process.stdout.receive() == f"got {word}\n".encode()
        assert not process.done
        await process.close_stdin()
        assert (await process.wait()).exit_code == 4


async def test_streams_lose_nothing_however_long(routed_box):
    size = 2 * READ_AHEAD + 1
    script = f"copy=$(mktemp); head -c {size} /dev/urandom | tee $copy; sha256sum $copy >&2; rm $copy"
    async with routed_box.start(script, max_output=100) as process:
        stdout, stderr, done = await asyncio.gather(
            process.stdout.read(), process.stderr.read(), process.wait()
        )
    assert len(stdout) == size
    assert hashlib.sha256(stdout).hexdigest() == stderr.split()[0].decode()
    assert not done.truncated


async def test_one_large_write_arrives_whole(box):
    async with box.start("wc -c", stdin=b"abc", open_stdin=True) as process:
        await process.write(bytes(9 << 20))
        await process.close_stdin()
        assert int((await process.wait()).stdout) == 3 + (9 << 20)


async def test_output_that_was_not_read_is_in_the_result_and_can_still_be_read(box):
    process = await box.start("cat; echo out; echo err >&2")
    done = await process.wait()
    assert (done.stdout, done.stderr) == (b"out\n", b"err\n")
    assert await process.stdout.read() == b"out\n"


async def test_waiting_without_reading_a_flood_ends_and_says_what_was_dropped(box):
    size = 3 * READ_AHEAD
    async with box.start(f"head -c {size} /dev/zero; echo end", max_output=10) as process:
        async for _ in process.stdout:
            break
        done = await process.wait()
        assert done.truncated
        assert done.stdout.endswith(b"end\n")
        with pytest.raises(UsageError, match="before you wait"):
            await process.stdout.read()


async def test_cancel_gives_a_result_with_the_output_so_far(box):
    async with box.start("echo up; sleep 99") as process:
        assert await process.stdout.receive() == b"up\n"
        process.cancel()
        assert (await process.wait()).cancelled


async def test_cancel_at_once_is_a_result_too(box):
    process = await box.start("sleep 99")
    process.cancel()
    assert (await process.wait()).cancelled


@pytest.mark.parametrize("command", ["sleep 99", "yes"])
async def test_leaving_the_block_kills_the_command(box, scratch, command):
    async with box.start(f"echo $$ > {scratch}; exec {command}") as process:
        pid = await wait_for_file(box, scratch)
    assert (await box.run(f"kill -0 {pid}")).exit_code == 1
    assert (await process.wait()).cancelled


async def test_output_that_was_cut_off_does_not_look_complete(box):
    async with Sandbox.attach(box.ticket) as other:
        process = await other.start("echo up; sleep 99")
        await process.stdout.receive()
    with pytest.raises(OperationInterruptedError):
        await process.stdout.read()


async def test_writing_needs_an_open_stdin_and_never_hangs_after_the_end(box):
    async with box.start("true") as process:
        with pytest.raises(UsageError, match="open_stdin"):
            await process.write("x")
    async with box.start("true", open_stdin=True) as process:
        await process.wait()
        for _ in range(3):
            await process.write("x")


async def test_a_command_that_cannot_start_raises_from_wait(box):
    async with box.start("true", user="no-such-user") as process:
        with pytest.raises(UsageError, match="no-such-user"):
            await process.wait()


async def test_merged_output_is_fetched_as_one_stream(box, monkeypatch):
    fetch, fetched = box.operations.fetch, []

    def noting(operation_id, stream):
        fetched.append(stream)
        return fetch(operation_id, stream)

    monkeypatch.setattr(box.operations, "fetch", noting)
    async with box.start("echo 1; echo 2 >&2; echo 3; exit 4", merge_output=True) as process:
        assert (await process.stdout.read(), await process.stderr.read()) == (b"1\n2\n3\n", b"")
        assert ((await process.wait()).exit_code, len(fetched)) == (4, 1)
