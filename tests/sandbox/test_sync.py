import asyncio
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sniffio

import harness.sandbox
from harness.errors import UsageError
from harness.sandbox import Hooks, Sandbox, SyncSandbox
from harness.sandbox.sync import _LoopHandle
from tests.sandbox.engine import containers, docker


@pytest.fixture(scope="module")
def sync_box(busybox):
    with SyncSandbox.open(busybox) as box:
        yield box


def public_names(kind):
    return {name for name in dir(kind) if not name.startswith("_")}


def test_it_has_all_that_the_async_one_has_but_for_the_operation_manager():
    assert public_names(Sandbox) - public_names(SyncSandbox) == {"operations"}


@pytest.mark.parametrize(
    "name",
    [
        *("Process", "NamedProcess", "Terminal", "Shell", "ResumableStream"),
        *("ForwardedPort", "PortConnection", "FileWatch", "MainProcess"),
    ],
)
def test_each_handle_has_all_that_its_async_one_has(name):
    wanted = {"close" if each == "aclose" else each for each in public_names(getattr(harness.sandbox, name))}
    assert wanted <= public_names(getattr(harness.sandbox, f"Sync{name}"))


def test_many_threads_each_get_their_own_result(sync_box):
    with ThreadPoolExecutor(16) as threads:
        results = list(threads.map(lambda n: sync_box.run(f"echo {n}").stdout, range(200)))
    assert results == [b"%d\n" % n for n in range(200)]


def test_files_and_their_errors(sync_box, scratch):
    sync_box.write_file(scratch, b"\0")
    assert sync_box.read_file(scratch) == b"\0"
    with pytest.raises(IsADirectoryError):
        sync_box.read_file("/tmp")


def test_a_started_command_streams(sync_box):
    with sync_box.start("cat; exec sleep 99", open_stdin=True) as process:
        process.write("hi")
        assert next(iter(process.stdout)) == b"hi"
        process.close_stdin()
        process.cancel()
        assert process.wait().cancelled
        assert list(process.stderr) == []


def test_ctrl_c_kills_the_command(sync_box, scratch):
    def interrupt():
        sync_box.run(f"until [ -s {scratch} ]; do sleep 0.01; done")
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        sync_box.run(f"echo $$ > {scratch}; exec sleep 99")
    assert sync_box.run(f"while kill -0 $(cat {scratch}); do sleep 0.01; done", timeout=30).exit_code == 0


def test_sandboxes_share_one_thread_and_may_be_ended_twice(sync_box, busybox, own_labels):
    def portals():
        return [thread for thread in threading.enumerate() if "portal" in thread.name]

    box = SyncSandbox.create(busybox, labels=own_labels)
    assert len(portals()) == 1
    box.detach()
    with pytest.raises(UsageError, match="detached"):
        box.run("true")
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: box.destroy(), range(2)))
    assert not containers(own_labels)
    assert sync_box.run("true").exit_code == 0


async def test_it_works_beside_an_async_one_with_no_noise(box, sync_box, caplog):
    with ThreadPoolExecutor(1) as thread:
        theirs = thread.submit(lambda: [sync_box.run("echo a").stdout for _ in range(100)])
        assert [(await box.run("echo b")).stdout for _ in range(100)] == [b"b\n"] * 100
    assert theirs.result() == [b"a\n"] * 100
    assert not caplog.records


@pytest.mark.parametrize(
    ("ending", "left"),
    [
        ("atexit.register(box.destroy)", 0),
        pytest.param("pass", 1, marks=pytest.mark.slow),
        pytest.param(
            "owner = type('Owner', (), {'__del__': lambda _, box=box: box.destroy()})()",
            1,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["atexit", "forgotten", "del"],
)
def test_a_program_that_still_holds_a_sandbox_exits_quietly(busybox, own_labels, ending, left):
    script = "import atexit; from harness.sandbox import SyncSandbox\n"
    script += (
        f"box = SyncSandbox.create({busybox!r}, labels={own_labels}, route='tunnel', lease=60)\n{ending}"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=30)
    found = containers(own_labels)
    for name in found:
        docker("rm", "-f", name)
    assert (done.returncode, done.stderr, len(found)) == (0, "", left)


async def test_cancelling_arun_kills_the_command(sync_box, scratch):
    task = asyncio.create_task(sync_box.arun(f"echo $$ > {scratch}; exec sleep 99"))
    await sync_box.arun(f"until [ -s {scratch} ]; do sleep 0.01; done")
    task.cancel()
    done = await sync_box.arun(f"while kill -0 $(cat {scratch}); do sleep 0.01; done", timeout=30)
    assert done.exit_code == 0


def test_a_holder_that_lets_go_waits_for_its_cancelled_work_to_clean_up(sync_box):
    began, cleaned = threading.Event(), []

    async def work():
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            cleaned.append((await sync_box._box.run("echo done")).stdout)

    bridge = _LoopHandle()
    future = bridge.start(work)
    began.wait()
    future.cancel()
    bridge.close()
    assert cleaned == [b"done\n"]


def test_a_hook_that_would_wait_for_its_own_loop_is_refused(sync_box):
    with pytest.raises(RuntimeError, match="hook"):
        SyncSandbox.create(engine="host", hooks=Hooks(booting=lambda: sync_box.run("true")))


def test_it_works_in_the_context_that_anyio_gives_a_trio_task():
    token = sniffio.current_async_library_cvar.set("trio")
    try:
        with SyncSandbox.open(engine="host") as box:
            assert box.run("echo ok").stdout == b"ok\n"
    finally:
        sniffio.current_async_library_cvar.reset(token)


def test_a_closed_one_says_so_to_a_thread_that_has_its_loops_old_number():
    with SyncSandbox.open(engine="host") as box:
        pass
    with ThreadPoolExecutor(1) as threads, pytest.raises(UsageError, match="destroyed"):
        threads.submit(box.run, "true").result()
