"""The suites that every engine must pass, on real pods."""

import os
import signal
import subprocess

import pytest

from harness.proxy import watchdog
from harness.sandbox import Sandbox, SandboxUnreachableError
from harness.sandbox.ticket import Ticket
from harness.testing.managers import ManagerConformance
from sandbox_agent.shared.token import token_hash
from tests.commands.probes import nap, output, until
from tests.commands.suite import AccidentCases, CommandCases, LimitCases
from tests.resources.test_tool import step
from tests.sandbox.test_much_output import flood

pytestmark = pytest.mark.slow

# One after another, each smaller than the agent.
CROWD = """
import os, select, time
ready, tell = os.pipe()
for _ in range(90):
    if not os.fork():
        held = b"x" * (10 << 20)
        os.write(tell, b".")
        time.sleep(600)
    select.select([ready], [], [], 0.5)[0] and os.read(ready, 1)
"""


@pytest.fixture(scope="module")
async def sandbox(namespace, anyio_backend):
    async with namespace.open() as box:
        yield box


@pytest.fixture(scope="module")
async def cramped(namespace, anyio_backend):
    """Its process limit is the node's. It requests all it may use, so the kernel spares its agent."""
    async with namespace.open(memory="128m", cpus=1, engine_options={"cpu_request": 1}) as box:
        yield box


class TestManager(ManagerConformance):
    @pytest.fixture
    def manager(self, sandbox):
        return sandbox.operations


class TestCommands(CommandCases):
    pass


class TestAccidents(AccidentCases):
    @pytest.fixture
    def victim(self, cramped):
        return cramped


class TestLimits(LimitCases):
    pass


async def test_a_terminal_and_a_named_process_outlive_their_client(sandbox):
    async with Sandbox.attach(sandbox.ticket) as first:
        await first.start("cat; exit 3", name="copy", stdin="one ", open_stdin=True)
        await (await first.terminal(name="shell")).write("kept=42\n")
    process, terminal = await sandbox.process("copy"), await sandbox.terminal(name="shell")
    await process.write("two")
    await process.close_stdin()
    done = await process.wait()
    assert (done.stdout, done.exit_code) == (b"one two", 3)
    await terminal.resize(100, 30)
    await terminal.write("sh -c 'echo $0 $(stty size); exec cat' $kept\n")
    await terminal.wait_for("^42 30 100$")
    await terminal.write("\x1a")
    await terminal.wait_for("Stopped")
    await terminal.aclose()
    assert (await step(sandbox, "ask", command="echo Well?; cat")).startswith("Well?\n[Waiting")
    await (await sandbox.process("ask")).aclose()


async def test_a_lasting_shell_keeps_its_state_through_a_timeout_and_a_new_client(sandbox):
    async with Sandbox.attach(sandbox.ticket) as first:
        shell = await first.shell(name="lasting")
        await shell.run("cd /tmp; X=1; f() { echo $PWD $X; return 3; }")
        assert (await shell.run("sleep 600", timeout=0.2)).timed_out
    async with sandbox.shell(name="lasting") as shell:
        done = await shell.run("f")
        assert (done.stdout, done.exit_code, done.shell_exited) == (b"/tmp 1\n", 3, False)


async def test_agent_kills_a_memory_hog_before_the_kernel_can_choose(namespace):
    kernel_kills = "grep -hs 'oom_kill ' /sys/fs/cgroup/{memory.events,memory/memory.oom_control}; true"
    async with namespace.open(memory="768m") as box:
        server = nap()
        await output(box, f"{server} &")
        done = await box.run("tail /dev/zero", timeout=60)
        assert (done.exit_code, done.out_of_memory) == (137, True)
        done = await box.run(f"python -c '{CROWD}'; kill -9 0", timeout=60)
        assert (done.exit_code, done.out_of_memory) == (137, True)
        assert await output(box, kernel_kills) == "oom_kill 0"
        await output(box, ["pkill", "-fx", server])


async def test_memory_guard_names_a_killed_child_and_leaves_other_processes_as_they_were(namespace):
    async with namespace.open(memory="768m") as box:
        running, stopped = [await output(box, "sleep 600 & echo $!") for _ in range(2)]
        await output(box, f"kill -STOP {stopped}")
        done = await box.run("tail /dev/zero || exit 1", timeout=60)
        assert (done.exit_code, done.out_of_memory) == (1, True)
        await until(box, f"ps -o stat= {running} | grep -q S && ps -o stat= {stopped} | grep -q T")


async def test_more_output_than_the_pod_has_memory(namespace):
    async with namespace.open(memory="256m") as box:
        await flood(box, 20)


async def test_a_frozen_agent_ends_a_call_and_is_used_again_once_it_wakes(namespace, monkeypatch):
    async with namespace.open() as box:
        # Only a process outside the pod can stop its PID 1.
        pid = agent_pid(box)
        os.kill(pid, signal.SIGSTOP)
        with monkeypatch.context() as hurried:
            hurried.setattr(watchdog, "TICK_SECONDS", 0.01)
            with pytest.raises(SandboxUnreachableError, match="not answering"):
                await box.read_file("/etc/passwd")
        os.kill(pid, signal.SIGCONT)
        assert await output(box, "echo ok") == "ok"


def agent_pid(box):
    """As this machine numbers it. The hash of its token is among its arguments."""
    own = token_hash(Ticket.decode(box.ticket).token)
    return int(subprocess.check_output(["pgrep", "-f", f"token-hash={own}"]))
