"""The agent as a guest on this machine, as the host engine runs it. Nothing here is destructive."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest

from sandbox_agent.process.processes import ProcessManager
from sandbox_agent.server.boot import boot
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire


async def run(manager, script, **fields):
    command = wire.Command(script=script, head_bytes=1 << 20, **fields)
    operation = wire.Operation(version=1, id=os.urandom(8).hex(), boot_id=manager.boot_id, command=command)
    state, updates = OperationState(operation), asyncio.Queue()
    manager.submit(operation, updates.put_nowait)
    while state.result is None:
        state.apply(await updates.get())
    return state


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize(
    "script",
    [
        "",
        "# only a comment",
        'echo "$0" $# "$-" $LINENO $?\necho $LINENO',
        'echo "$BASH_EXECUTION_STRING"',
        "echo 'é 日本 😀 \x01 \x7f \\ \t' \r\n\n",
        "  echo a\\\nb  \\",
        "set -e; false; echo no",
        "set -e; false && true",
        "trap 'echo bye $?' EXIT; exit 3",
        "f() { return 4; }; f",
        "cat <<'END'\n$x `y`\nEND",
        "shopt -s extglob\necho @(none)",
        "ls /proc/self/fd; readlink /proc/self/fd/0",
        "grep -E '^Sig(Blk|Ign)' /proc/self/status",
        "env | sort; true",
        "x=é; echo ${#x} $SECONDS",
        "echo first\n)",
    ],
)
async def test_script_behaves_as_under_bash_dash_c(script, tmp_path):
    variables = {"PATH": os.defpath, "HOME": str(tmp_path), "LANG": "C.UTF-8"}
    async with boot(workdir=str(tmp_path), variables=variables) as (manager, environment):
        given = (await run(manager, "cat /proc/$$/environ")).stdout.head.decode()
        expected = subprocess.run(
            [environment.shell, "-c", script],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=tmp_path,
            env=dict(entry.split("=", 1) for entry in given.split("\0")[:-1]),
        )
        for _ in range(3):  # In new shells and in waiting ones.
            state = await run(manager, script)
            assert state.stdout.head == expected.stdout
            assert state.result.command.exit_code == expected.returncode


async def test_leaving_kills_its_own_processes_and_removes_its_logs_and_touches_no_others(tmp_path):
    with subprocess.Popen(["sh", "-c", "read x; exit 7"], stdin=subprocess.PIPE) as bystander:
        async with boot(workdir=str(tmp_path)) as (manager, _):
            state = await run(manager, "setsid sleep 60 & echo $!; seq 200000", log_bytes=1000)
            daemon = int(state.stdout.head.split()[0])
            log = Path(state.result.command.log_path)
            assert (await run(manager, "sleep 60", timeout_seconds=0.01)).result.command.timed_out
            assert (alive(daemon), log.exists(), alive(bystander.pid)) == (True, True, True)
            bystander.stdin.close()
            os.waitid(os.P_PID, bystander.pid, os.WEXITED | os.WNOWAIT)
            await run(manager, "true")
        assert (alive(daemon), log.parent.exists(), bystander.wait()) == (False, False, 7)


async def test_the_users_own_start_up_files_are_not_read(tmp_path):
    for name in (".bashrc", ".profile"):
        (tmp_path / name).write_text("export PROVIDER_KEY=secret\n")
    async with boot(workdir=str(tmp_path), variables={"HOME": str(tmp_path)}) as (manager, _):
        assert (await run(manager, 'echo "[$PROVIDER_KEY]"')).stdout.head == b"[]\n"


async def test_other_work_runs_between_two_spawns_and_a_cancelled_turn_blocks_nobody():
    events = []

    async def spawn():
        await processes.wait_to_spawn()
        events.append("spawn")
        asyncio.get_running_loop().call_soon(events.append, "other work")

    async with ProcessManager() as processes:
        first, cancelled, *others = [asyncio.create_task(spawn()) for _ in range(4)]
        await asyncio.sleep(0)
        cancelled.cancel()
        await asyncio.gather(first, *others)
        await asyncio.sleep(0)
    assert events == ["spawn", "other work"] * 3
