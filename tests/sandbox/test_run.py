import asyncio
import errno
import hashlib
import random
import signal
from pathlib import PurePosixPath

import anyio
import pytest

from harness.errors import UsageError
from harness.sandbox import ExpiredError, IdConflictError, OperationError, Sandbox
from tests.sandbox.engine import wait_for_file


async def test_a_failed_command_is_a_result_with_exact_bytes(routed_box, route):
    done = await routed_box.run(r"printf 'a\0\377'; echo oops >&2; exit 3")
    assert (done.exit_code, done.stdout, done.stderr) == (3, b"a\0\xff", b"oops\n")
    assert (done.timed_out, done.truncated, done.cancelled) == (False, False, False)
    assert routed_box.route == route


async def test_each_option_reaches_the_command(box):
    done = await box.run(
        ["sh", "-c", "cat; echo $A >&2; pwd; id -un"],
        stdin="hi ",
        cwd=PurePosixPath("/tmp"),
        env={"A": "1"},
        user="nobody",
        merge_output=True,
    )
    assert done.stdout == b"hi 1\n/tmp\nnobody\n"


@pytest.mark.parametrize(
    ("argv", "expected"),
    [
        (["sh", "-c", "exit 124"], (124, None, None)),
        (["sh", "-c", "kill $$"], (143, signal.SIGTERM, None)),
        (["no-such-program"], (127, None, errno.ENOENT)),
        (["/etc/passwd"], (126, None, errno.EACCES)),
    ],
)
async def test_each_way_to_end_can_be_told_apart(box, argv, expected):
    done = await box.run(argv)
    assert (done.exit_code, done.signal, done.spawn_errno) == expected
    assert not done.timed_out


async def test_a_timeout_keeps_what_was_printed(box):
    done = await box.run("echo begun; sleep 99", timeout=0.5)
    assert (done.timed_out, done.stdout) == (True, b"begun\n")


async def test_large_input_and_output_arrive_whole(routed_box):
    data = random.Random(0).randbytes(12 << 20)
    done = await routed_box.run(["cat"], stdin=data)
    assert not done.truncated
    assert hashlib.sha256(done.stdout).digest() == hashlib.sha256(data).digest()


async def test_a_command_that_ignores_its_large_input_still_ends(box):
    assert (await box.run(["true"], stdin=bytes(20 << 20))).exit_code == 0


async def test_output_over_the_limit_keeps_both_ends_and_says_so(box):
    done = await box.run("printf 0123456789", max_output=4)
    assert (done.stdout, done.stdout_dropped, done.truncated) == (b"0189", 6, True)


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ([], {}),
        (b"true", {}),
        (["echo", 1], {}),
        ("echo \0", {}),
        ("echo \ud800", {}),
        ("true", {"timeout": 0}),
        ("true", {"env": {"A": 1}}),
        ("true", {"user": "no-such-user"}),
        ("true", {"max_output": 1 << 40}),
        ("true", {"id": ""}),
        ("true", {"stdin": 5}),
        ("true", {"stdin": "\ud800"}),
    ],
)
async def test_bad_arguments_are_usage_errors(box, command, options):
    with pytest.raises(UsageError):
        await box.run(command, **options)


async def test_a_script_too_large_to_send_is_refused_and_safe_to_retry(box):
    with pytest.raises(OperationError) as raised:
        await box.run("#" * (5 << 20))
    assert raised.value.retry_safe


@pytest.mark.parametrize("how", ["task", "scope"])
async def test_the_command_is_dead_by_the_time_its_cancelled_caller_ends(box, scratch, how):
    scope = anyio.CancelScope()

    async def call():
        with scope:
            await box.run(f"echo $$ > {scratch}; exec sleep 99")

    task = asyncio.create_task(call())
    pid = await wait_for_file(box, scratch)
    (task if how == "task" else scope).cancel()
    await asyncio.wait([task])
    assert (await box.run(f"kill -0 {pid}")).exit_code == 1


async def test_a_named_command_runs_once_for_every_caller(box, scratch):
    script = f"echo ran >> {scratch}; sleep 0.1; cat {scratch}"
    async with Sandbox.attach(box.ticket) as other:
        results = await asyncio.gather(*(each.run(script, id=scratch) for each in (box, box, other)))
        results.append(await other.run(script, id=scratch))
    assert [done.stdout for done in results] == [b"ran\n"] * 4
    with pytest.raises(IdConflictError) as raised:
        await box.run("true", id=scratch)
    assert raised.value.retry_safe


async def test_a_named_command_with_large_input_runs_once(box, scratch):
    data = bytes(3 << 20)
    script = f"wc -c >> {scratch}; cat {scratch}"
    calls = [box.run(script, stdin=each, id=scratch) for each in (data, data[: 2 << 20], data)]
    first, conflict, second = await asyncio.gather(*calls, return_exceptions=True)
    assert isinstance(conflict, IdConflictError)
    results = [first, second, await box.run(script, stdin=data, id=scratch)]
    assert [done.stdout for done in results] == [b"3145728\n"] * 3


async def test_an_evicted_result_is_expired_and_not_run_again(box, scratch):
    script = f"echo ran >> {scratch}; head -c 70000000 /dev/zero"
    await box.run(script, id=scratch, max_output=128 << 20)
    with pytest.raises(ExpiredError) as raised:
        await box.run(script, id=scratch, max_output=128 << 20)
    assert not raised.value.retry_safe
    assert await box.read_file(scratch) == b"ran\n"


async def test_files_and_folders_go_in_and_out(routed_box, scratch, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a").write_text("a")
    await routed_box.upload(tmp_path / "in", scratch)
    await routed_box.write_file(f"{scratch}/b", b"\0")
    await routed_box.download(scratch, tmp_path / "out")
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == {"a": b"a", "b": b"\0"}
    with pytest.raises(FileNotFoundError):
        await routed_box.read_file(f"{scratch}/c")
