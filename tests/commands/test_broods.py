"""Commands that come in a burst get forked shells, which must be as good as those that start alone."""

import asyncio
import re

import pytest

from harness.sandbox import Sandbox
from tests.commands.probes import count, in_parallel, nap, output, until, until_broods_leave

IS_FORKED = "read -r _ _ _ _ _ session _ </proc/$$/stat; [ $session != $$ ]"
NOT_FORKED = 77
STATE = r"""
    :; declare -p | grep -v ' BASH_EXECUTION_STRING=' | grep ^declare
    shopt; set -o; trap; hash; jobs; alias; declare -F; umask; dirs; env | sort
    echo "$- $0 $# $PPID $BASH_SUBSHELL $((BASHPID == $$)) $LINENO"
    id; ls /proc/$$/fd; readlink /proc/$$/fd/0; cat /proc/$$/oom_score_adj; grep ^Cap /proc/$$/status
    grep -E '^Sig(Blk|Ign)' /proc/self/status; ulimit -a | grep -v locks
    ps -o pgid= -p $$ | grep -c $$; echo é >/dev/stderr; cd -; break; no-such-program
    (exit 3) & wait -n; echo $?
    trap 'echo bye $?' EXIT; trap 'echo caught' INT; kill -INT $$; set -e; false; echo unreached
"""


@pytest.fixture(scope="module")
async def box(anyio_backend):
    async with Sandbox.open() as box:
        yield box


def unseen(script):
    """A script that mentions `$$` is never given a fork. Bash joins these lines before it reads them."""
    return script.replace("$$", "$\\\n$")


async def forked(box, script, **options):
    """Run a script once, in a forked shell, and as often as it takes in others that do nothing."""
    async with asyncio.timeout(200):
        while True:
            await in_parallel(16, 8, lambda _: box.run(":", **options))
            done = await box.run(unseen(f"({IS_FORKED}) || exit {NOT_FORKED}; {script}"), **options)
            if done.exit_code != NOT_FORKED:
                return done


async def sessions(box, times, width, script=":", **options):
    """The pid and session of each command's shell."""
    seen = []

    async def one(_):
        shown = await output(box, unseen(f"{IS_FORKED}; echo $$ $session; {script}"), **options)
        seen.append(tuple(shown.split()))

    await in_parallel(times, width, one)
    return seen


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"user": "nobody", "cwd": "/lib", "merge_output": True},
        {"env": {"PATH": "/it's é:/bin", "SHLVL": "3", "a.b": "c\nd", "IFS": "x", "f": "1", "LANG": "C"}},
    ],
    ids=["default", "user and linked folder", "odd variables"],
)
async def test_forked_shell_is_in_the_state_of_one_that_started_alone(box, options):
    options = {**options, "env": {**options.get("env", {}), "FIRST": "of its launch"}}
    alone = await box.run(unseen(f"({IS_FORKED}) && exit {NOT_FORKED}; {STATE}"), **options)
    fork = await forked(box, STATE, **options)
    assert alone.stdout.endswith(b"3\ncaught\nbye 1\n")
    assert fork.stdout.splitlines() == alone.stdout.splitlines()
    assert (fork.exit_code, fork.stderr) == (alone.exit_code, alone.stderr)


async def test_nothing_comes_down_from_an_earlier_shell(box):
    numbers = {(await forked(box, "echo $RANDOM$RANDOM$RANDOM")).stdout for _ in range(5)}
    assert len(numbers) == 5


@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ("echo $!", ""),
        ("echo ${!}", ""),
        ("read -r _ _ _ _ _ session _ </proc/self/stat; echo $((session == $$))", "1"),
        ("set -eu -x; :", "++ :"),
        ("set -o xtrace; :", "++ :"),
    ],
)
async def test_script_that_could_tell_a_fork_is_not_given_one(box, script, shown):
    for _ in range(3):
        await forked(box, ":", merge_output=True)
        assert await output(box, script, merge_output=True) == shown


async def test_forked_shell_ends_and_is_killed_as_any_other(box):
    assert (await forked(box, "kill -TERM $$")).signal == 15
    assert (await forked(box, "exec sh -c 'exit 9'")).exit_code == 9
    text = "é" * 2000
    assert (await forked(box, f"echo {text}")).stdout.decode() == f"{text}\n"
    server, sleeper = nap(), nap()
    await forked(box, f"setsid {server} &")
    done = await forked(box, f"setsid {sleeper} & {sleeper}", timeout=0.3)
    assert (done.timed_out, await count(box, sleeper), await count(box, server)) == (True, 0, 1)
    await output(box, ["pkill", "-fx", server])


async def test_no_command_shares_its_session_with_what_another_left(box):
    server = nap()
    left = (await forked(box, f"{IS_FORKED}; set -m; {server} & echo $session")).stdout.decode().strip()
    assert left not in {session for _, session in await sessions(box, 20, 1)}
    await forked(box, "pkill -s 0")
    assert await count(box, server) == 1
    await output(box, ["pkill", "-fx", server])


async def test_no_command_shares_its_session_with_another_that_runs(box):
    # Each holds a file that is named for its session, and fails if another does.
    hold = "[ ! -s /tmp/held$session ] && echo 1 >/tmp/held$session && : >/tmp/held$session"
    seen = []
    async with asyncio.timeout(200):
        while sum(pid != session for pid, session in seen) < 50:
            seen += await sessions(box, 200, 16, hold)
    assert len({pid for pid, _ in seen}) == len(seen)


@pytest.mark.parametrize(
    "accident", ["kill -9 -1", "kill -STOP -1", 'rm -r "$PWD"', "cd ..; rm -r workspace; mkdir workspace"]
)
async def test_each_command_runs_once_after(box, accident):
    await forked(box, accident)
    for number in range(1, 5):
        done = await box.run("echo >>runs; mapfile lines <runs; echo ${#lines[@]}", timeout=20)
        assert (done.stdout, done.stderr) == (b"%d\n" % number, b"")
    await output(box, "rm runs")


async def test_what_bash_does_at_its_start_is_done_once_for_each_command(box):
    await box.write_file("/tmp/env.sh", b"export N=$((N + 1))")
    for _ in range(40):
        assert await output(box, "echo $N", env={"BASH_ENV": "/tmp/env.sh"}) == "1"
    for _ in range(40):
        assert re.fullmatch(rb".*setlocale.*\n", (await box.run(":", env={"LC_ALL": "xx_YY"})).stderr)


async def test_where_bash_cannot_fork_shells_each_starts_alone():
    async with Sandbox.open() as box:
        wrapper = 'mv /usr/bin/bash /usr/bin/real; printf "%s\\n" "$0" "$1" >/bin/bash; chmod +x /bin/bash'
        await output(box, ["bash", "-c", wrapper, "#!/usr/bin/real", 'cd /tmp; exec -a bash real "$@"'])
        assert all(pid == session for pid, session in await sessions(box, 60, 8, "[ $PWD = /tmp ]"))


@pytest.mark.parametrize(
    ("limit", "server"),
    [
        ({"processes": 256}, "threads = [threading.Thread(target=stay).start() for _ in range(205)]"),
        ({"memory": "256m"}, "held = b'x' * (215 << 20)"),
    ],
    ids=["processes", "memory"],
)
async def test_burst_near_a_limit_forks_nothing_and_costs_no_server_its_life(limit, server):
    program = f"import threading\nstay = threading.Event().wait\n{server}\nprint(flush=True)\nstay()"
    async with Sandbox.open(**limit) as box:
        await forked(box, ":")
        await until_broods_leave(box)
        async with box.start(["python", "-c", program]) as process:
            await process.stdout.receive()
            assert all(pid == session for pid, session in await sessions(box, 100, 4))
            assert await output(box, ["pgrep", "-cf", "^python -c"]) == "1"


async def test_broods_leave_when_the_burst_is_over():
    async with Sandbox.open() as box:
        await forked(box, ":")
        await until(box, ["sh", "-c", "[ $(pgrep -cx bash) = 2 ] && ! ps -eo stat= | grep -q Z"])
