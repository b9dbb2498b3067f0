"""What commands do in any engine's sandbox, on the default image.

Inherit from these classes in a test module, and give them the fixture that they name.
"""

import asyncio
import errno
import hashlib
import random
import signal

import pytest

from harness.errors import HarnessError
from tests.commands.probes import (
    SETSID,
    agent_usage,
    count,
    in_parallel,
    nap,
    output,
    until,
)


class CommandCases:
    """Needs `sandbox`, which other tests may share."""

    @pytest.fixture
    async def folder(self, sandbox):
        return await output(sandbox, "mktemp -d")

    @pytest.mark.parametrize("prefix", ["", SETSID], ids=["plain", "setsid"])
    async def test_background_child_does_not_hold_the_result_and_lives_on(self, sandbox, prefix):
        sleeper = nap()
        assert await output(sandbox, f"{prefix} {sleeper} & echo up") == "up"
        await until(sandbox, f"pkill -fx '{sleeper}'")

    async def test_background_printer_never_blocks_and_is_in_no_other_result(self, sandbox, folder):
        printer = "until [ -e go ]; do sleep 0.01; done; seq 900000 && seq 900000 >&2 && touch printed"
        assert await output(sandbox, f"({printer}) & echo up", cwd=folder) == "up"
        done = await sandbox.run(
            "touch go; until [ -e printed ]; do sleep 0.01; done", cwd=folder, timeout=30
        )
        assert (done.exit_code, done.stdout, done.stderr) == (0, b"", b"")

    async def test_endless_background_printer_leaves_the_agent_responsive(self, sandbox):
        done = await sandbox.run("yes & echo $! >&2", max_output=1000)
        assert [await output(sandbox, "echo ok") for _ in range(20)] == ["ok"] * 20
        await output(sandbox, f"kill {int(done.stderr)}")

    async def test_nothing_waits_for_a_terminal_a_pager_or_an_editor(self, sandbox, folder):
        assert await output(sandbox, "cat") == await output(sandbox, ["cat"]) == ""
        assert (await sandbox.run("read x </dev/tty", timeout=20)).exit_code == 1
        script = """
            git init -q . && git config user.name A && git config user.email a@example.invalid
            git config core.editor 'sleep 600;' && git config core.pager 'sleep 600;'
            seq 5000 >a && git add a && git commit -qm a && git show | wc -l >&2 && git show
            echo more >>a && git commit -a
        """
        done = await sandbox.run(script, cwd=folder, timeout=20)
        assert (done.exit_code, done.timed_out) == (1, False)
        assert done.stdout.endswith(b"+5000\n")
        assert b"empty commit message" in done.stderr

    @pytest.mark.parametrize("how", ["timeout", "cancel"])
    async def test_whole_tree_is_killed_and_an_earlier_server_is_not(self, sandbox, how):
        server, sleeper = nap(), nap()
        await output(sandbox, f"{server} &")
        script = f"""
            {SETSID} {sleeper} &
            (env -i $(type -p python) -c 'import os; os.setsid(); os.fork() or os.system("/bin/{sleeper}")' &)
            set -m; nohup {sleeper} >/dev/null 2>&1 &
            sh -c 'trap "" TERM; {sleeper}' &
            until [ $(pgrep -cfx '(/bin/)?{sleeper}') = 4 ]; do sleep 0.01; done; echo begun; wait
        """
        async with sandbox.start(script, timeout=2 if how == "timeout" else None) as process:
            assert await process.stdout.receive() == b"begun\n"
            if how == "cancel":
                process.cancel()
            done = await process.wait()
        assert (done.timed_out, done.cancelled) == (how == "timeout", how == "cancel")
        assert (await count(sandbox, f".*{sleeper}.*"), await count(sandbox, server)) == (0, 1)
        await output(sandbox, ["pkill", "-fx", server])

    async def test_timeout_keeps_the_output_and_kills_another_users_tree(self, sandbox):
        sleeper = nap()
        done = await sandbox.run(f"echo begun; set -m; ({sleeper} &); {sleeper}", user="nobody", timeout=1)
        assert (done.timed_out, done.stdout, await count(sandbox, sleeper)) == (True, b"begun\n", 0)

    async def test_exit_signal_and_failures_to_start_are_told_apart(self, sandbox):
        commands = [["sh", "-c", "exit 124"], ["sh", "-c", "kill $$"], ["no-such-program"], ["/etc/passwd"]]
        results = [await sandbox.run(argv) for argv in commands]
        assert [(done.exit_code, done.signal, done.spawn_errno, done.timed_out) for done in results] == [
            (124, None, None, False),
            (143, signal.SIGTERM, None, False),
            (127, None, errno.ENOENT, False),
            (126, None, errno.EACCES, False),
        ]
        done = await sandbox.run("true", cwd="/no/such/folder")
        assert (done.spawn_errno, done.spawn_path) == (errno.ENOENT, "/no/such/folder")

    @pytest.mark.parametrize(
        ("script", "exit_code"),
        [("set -eu; false", 1), ("exec >/dev/null", 0), ("cd /; export A=1; exit 9", 9), ("if", 2)],
    )
    async def test_no_script_harms_the_next(self, sandbox, script, exit_code):
        assert (await sandbox.run(script)).exit_code == exit_code
        assert await output(sandbox, "echo ok $A $PWD") == f"ok {sandbox.environment.workdir}"

    async def test_replaced_folder_is_the_one_that_a_script_starts_in(self, sandbox, folder):
        for number in range(6):
            await output(sandbox, f"rm -r {folder}; mkdir {folder}; touch {folder}/{number}")
            assert await output(sandbox, "ls", cwd=folder) == str(number)

    async def test_script_sees_what_the_last_one_added_to_bash_env(self, sandbox, folder):
        for number in range(6):
            script = 'echo $((N)); echo "((N += 1))" >>$BASH_ENV'
            assert await output(sandbox, script, env={"BASH_ENV": f"{folder}/start"}) == str(number)

    async def test_waiting_shell_that_exits_with_0_and_its_script_unread_is_replaced(self, sandbox, folder):
        await sandbox.write_file(f"{folder}/start", b"if rm quit 2>&-; then read -N1; exit 0; fi")
        for number in range(6):
            script = "touch quit; echo ran" if number == 2 else "echo ran"
            assert await output(sandbox, script, cwd=folder, env={"BASH_ENV": "./start"}) == "ran"
        # Whichever shell took the file is reached by now, or by two commands that come together.
        both = [output(sandbox, "echo ran", cwd=folder, env={"BASH_ENV": "./start"}) for _ in range(2)]
        assert await asyncio.gather(*both) == ["ran", "ran"]
        assert await output(sandbox, ["ls", folder]) == "start"

    async def test_script_gets_no_signal_that_was_meant_for_its_waiting_shell(self, sandbox):
        for _ in range(60):
            assert await output(sandbox, "trap 'echo continued' CONT; /bin/sh -c :") == ""

    async def test_large_scripts_and_argvs_work_and_a_nul_is_refused(self, sandbox):
        text = "a line with é, $x and `y`\n" * 12_000
        assert await output(sandbox, f"cat <<'END'\n{text}END") == text.strip()
        argv = ["printf", "%s", *["x" * 65536] * 16]
        assert len(await output(sandbox, argv)) == 1 << 20
        for command in ("echo a\0b", ["echo", "a\0b"]):
            with pytest.raises(HarnessError, match="NUL"):
                await sandbox.run(command)

    async def test_call_chooses_its_user_folder_and_variables(self, sandbox):
        script = 'echo $(id -u) $(id -G) $HOME $PWD "$A" >/dev/stdout; grep CapEff /proc/self/status'
        for value in ("it's $x", "it's $x", "it's $x", "other"):
            shown = await output(sandbox, script, user="nobody", cwd="/etc", env={"A": value})
            assert shown == f"65534 65534 /nonexistent /etc {value}\nCapEff:\t{0:016}"
        assert await output(sandbox, ["id", "-G"], user="4321:77") == "77"
        assert await output(sandbox, 'echo $(id -u) "[$A]"') == "0 []"
        with pytest.raises(HarnessError, match="no user 'stranger'"):
            await sandbox.run("true", user="stranger")

    @pytest.mark.parametrize("size", [10, 300_000, 20 << 20])
    @pytest.mark.parametrize("command", ["sha256sum", ["sha256sum"]], ids=["script", "argv"])
    async def test_stdin_arrives_whole(self, sandbox, command, size):
        data = random.Random(size).randbytes(size)
        assert await output(sandbox, command, stdin=data) == f"{hashlib.sha256(data).hexdigest()}  -"

    async def test_command_may_leave_its_stdin_unread(self, sandbox):
        for script in ("echo ok", "exec <&-; sleep 0.1; echo ok"):
            assert await output(sandbox, script, stdin=bytes(20 << 20)) == "ok"

    async def test_conversation_over_stdin_and_stdout(self, sandbox):
        async with sandbox.start("while read x; do echo $((x * 2)); done", open_stdin=True) as process:
            for number in range(3):
                await process.write(f"{number}\n")
                assert int(await process.stdout.receive()) == number * 2
            await process.close_stdin()
            assert (await process.wait()).exit_code == 0

    async def test_output_is_the_exact_bytes(self, sandbox):
        done = await sandbox.run(r"printf '\377\0\303'; sleep 0.1; printf '\251\r\n'; printf '\376' >&2")
        assert (done.stdout, done.stderr) == (b"\xff\x00\xc3\xa9\r\n", b"\xfe")
        done = await sandbox.run("echo 1; echo 2 >&2; echo 3", merge_output=True)
        assert (done.stdout, done.stderr) == (b"1\n2\n3\n", b"")

    async def test_long_output_keeps_its_head_and_tail_and_counts_the_rest(self, sandbox):
        whole = "".join(f"{number}\n" for number in range(1, 1_500_001)).encode()
        for half in (500, 3 << 20):
            done = await sandbox.run("seq 1500000", max_output=2 * half)
            assert (done.stdout, done.stdout_dropped) == (whole[:half] + whole[-half:], len(whole) - 2 * half)

    async def test_streamed_output_is_whole_although_the_reader_is_late(self, sandbox, folder):
        async with sandbox.start("head -c 60000000 /dev/zero; touch ended", cwd=folder) as process:
            await asyncio.sleep(0.3)
            assert await output(sandbox, "ls", cwd=folder) == ""
            assert sum([len(chunk) async for chunk in process.stdout]) == 60_000_000

    @pytest.mark.slow
    async def test_many_commands_leave_nothing_behind(self, sandbox):
        async def one(_):
            done = await sandbox.run("true")
            assert (done.exit_code, done.stdout, done.stderr) == (0, b"", b"")

        await in_parallel(100, 16, one)
        memory, _, descriptors = await agent_usage(sandbox)
        await in_parallel(2000, 16, one)
        memory_after, _, descriptors_after = await agent_usage(sandbox)
        assert memory_after < memory + 2
        assert descriptors_after <= descriptors + 6  # Two waiting shells may be there or not.


class AccidentCases:
    """Needs `victim`: a sandbox that only these tests use."""

    @pytest.mark.parametrize(
        "accident",
        [
            "pkill -9 python",
            "kill -9 -1",
            "kill -STOP -1",
            "kill -STOP $(pgrep -x bash | grep -vx $$)",
            "for signal in $(seq 64); do kill -$signal 1; done",
            "pkill -9 bash",
            "kill -9 0",
            "rm -rf /tmp/*",
            'rm -rf "$PWD"',
        ],
    )
    async def test_next_command_works_after(self, victim, accident):
        boot_id = victim.operations.boot_id
        for _ in range(3):
            await victim.run(accident, timeout=20)
            assert await output(victim, "echo ok >>runs; cat runs; rm runs") == "ok"
        assert victim.operations.boot_id == boot_id

    async def test_no_shell_is_being_started_when_the_next_command_stops_every_process(self, victim):
        for _ in range(100):
            assert (await victim.run("for i in {1..200}; do kill -STOP -1; done", timeout=20)).stdout == b""
        assert await output(victim, "echo ok") == "ok"


class LimitCases:
    """Needs `cramped`: a sandbox that only these tests use, with 128 MiB of memory and 128 processes."""

    async def test_orphans_are_reaped(self, cramped):
        done = await cramped.run("for i in $(seq 400); do (sleep 0.001 &); done", timeout=60)
        assert (done.exit_code, done.stderr, done.out_of_processes) == (0, b"", False)
        await until(cramped, "! ps -eo stat= | grep -q Z")

    @pytest.mark.parametrize(
        "hog",
        [
            "tail /dev/zero",
            # Each stays smaller than the agent. The first to be killed ends the rest.
            "for i in $(seq 60); do dd if=/dev/zero of=/dev/null bs=6M & done; wait -n; kill -9 0",
        ],
        ids=["one", "sixty"],
    )
    async def test_memory_hog_dies_and_the_limit_is_named(self, cramped, hog):
        done = await cramped.run(hog, timeout=60)
        assert (done.exit_code, done.out_of_memory, done.timed_out) == (137, True, False)
        await until(cramped, "! pgrep -x dd")
        done = await cramped.run("echo ok")
        assert (done.stdout, done.out_of_memory) == (b"ok\n", False)

    @pytest.mark.parametrize(("rest", "exit_code"), [("|| exit 1", 1), ("| cat", 0), ("& wait $!", 137)])
    async def test_memory_limit_is_named_when_it_kills_only_a_child(self, cramped, rest, exit_code):
        done = await cramped.run(f"tail /dev/zero {rest}", timeout=60)
        assert (done.exit_code, done.out_of_memory) == (exit_code, True)

    async def test_loop_of_forks_dies_and_the_limit_is_named(self, cramped):
        done = await cramped.run("while :; do sleep 600 & done", timeout=60)
        assert (done.exit_code, done.out_of_processes, done.timed_out) == (137, True, False)
        await until(cramped, "! pgrep -x sleep")

    @pytest.mark.parametrize(
        "loop",
        [
            "bomb() { bomb | bomb & }; bomb",
            "python -c 'import os, time\nwhile os.fork(): pass\nos.setsid(); time.sleep(600)'",
        ],
        ids=["bomb", "leaves the table full"],
    )
    async def test_forks_left_in_the_background_are_cleared_and_a_server_is_not(self, cramped, loop):
        server = nap()
        await output(cramped, f"{server} &")
        await cramped.run(loop, timeout=60)
        await until(cramped, "sleep 0.2; [ $(ps -e | wc -l) -lt 12 ]")
        await output(cramped, ["pkill", "-fx", server])
