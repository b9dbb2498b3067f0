import subprocess
import sys


def printed_by(script):
    return subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)


def test_work_is_shielded_from_the_first_scope_that_a_program_makes():
    script = """
import asyncio, anyio
from harness.concurrency import to_completion

async def main():
    print(await to_completion(asyncio.sleep(0, "plain")))
    with anyio.CancelScope() as scope:
        scope.cancel()
        print(await to_completion(asyncio.sleep(0, "shielded")))

asyncio.run(main())
"""
    assert printed_by(script) == "plain\nshielded\n"


def test_neither_a_cancellation_nor_the_exit_waits_for_a_daemon_thread():
    script = """
import asyncio, threading
from harness.concurrency import in_daemon_thread

async def main():
    began = threading.Event()
    print(await in_daemon_thread(lambda: 6 * 7))
    stuck = asyncio.create_task(in_daemon_thread(lambda: (began.set(), threading.Event().wait())))
    await asyncio.to_thread(began.wait)
    stuck.cancel()
    await asyncio.wait([stuck])
    print(stuck.cancelled())

asyncio.run(main())
"""
    assert printed_by(script) == "42\nTrue\n"
