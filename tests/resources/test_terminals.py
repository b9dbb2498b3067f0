import asyncio
import signal

import pytest

from harness.errors import UsageError
from harness.sandbox import NameTakenError, NoMatchError, Sandbox, SyncSandbox, Terminal
from tests import foreign_images

BASH = ["bash", "--norc"]
PROMPT = {"PS1": "ready> "}
ASK_POSITION = r"stty -echo; printf 'ab\ncde\033[6n'; read -d R reply; echo; echo at ${reply#*[}"


async def test_a_repl_answers_on_each_route(routed_box):
    async with routed_box.terminal("python3 -q") as terminal:
        await terminal.wait_for(">>> $")
        await terminal.write("6*7\n")
        await terminal.wait_for("^42\n>>>$")
        assert await terminal.screen() == ">>> 6*7\n42\n>>>"
        await terminal.write("exit(3)\n")
        assert (await terminal.wait()).exit_code == 3


async def test_job_control_signals_and_resizing_reach_the_foreground_job(box):
    job = "sh -c 'trap \"stty size\" WINCH; echo began; while :; do sleep 0.02; done'\n"
    async with box.terminal(BASH, env=PROMPT, size=(100, 30)) as terminal:
        await terminal.write(job)
        await terminal.wait_for("began$")
        await terminal.resize(120, 40)
        await terminal.wait_for("40 120")
        await terminal.write("\x1a")
        await terminal.wait_for(r"Stopped(.|\n)*ready> \Z")
        await terminal.write("kill -9 %1; sh -c 'echo again; exec cat'\n")
        await terminal.wait_for("^again")
        await terminal.signal(signal.SIGTERM)
        await terminal.wait_for("Terminated")
        await terminal.write("sh -c 'echo third; exec cat'\n")
        await terminal.wait_for("^third")
        await terminal.write("\x03")
        await terminal.wait_for(r"\^C\nready> \Z")
        assert terminal.size == (120, 40)


async def test_a_program_that_redirected_its_streams_can_still_open_the_terminal(box):
    script = (
        "exec </dev/null &>/dev/null; sleep 0.05; echo -n word: >/dev/tty; read -r w </dev/tty; exit ${#w}"
    )
    async with box.terminal(script) as terminal:
        await terminal.wait_for("word:")
        await terminal.write("three\n")
        assert (await terminal.wait()).exit_code == 5


async def test_raw_bytes_are_whole_beyond_what_the_sandbox_keeps(box):
    async with box.terminal("seq 300000") as terminal:
        assert await terminal.stdout.read() == b"".join(b"%d\r\n" % n for n in range(1, 300001))
        assert (await terminal.screen()).endswith("299999\n300000")


async def test_a_key_and_its_echo_take_one_call(box):
    async with box.terminal("cat") as terminal:
        assert [await terminal.exchange(key) for key in "abc"] == [b"a", b"b", b"c"]


async def test_a_pager_leaves_the_screen_as_it_found_it(box):
    async with box.terminal("echo before; seq 100 | less; echo after; cat") as terminal:
        assert "before" not in (await terminal.wait_for("^23\n:")).string
        await terminal.write("q")
        assert (await terminal.wait_for("after")).string == "before\nafter"


async def test_a_query_is_answered_once_however_many_clients_render_it(box, name):
    async with box.terminal(f"{ASK_POSITION}; read -r line; echo got ${{#line}}; cat", name=name) as first:
        await first.wait_for("at 2;4")
        second = await box.terminal(name=name)
        await second.wait_for("at 2;4")
        await second.write("x\n")
        await first.wait_for("got 1$")
        await second.aclose()


async def test_a_query_that_the_program_gave_up_on_is_not_answered(box):
    async with box.terminal(
        r"stty -echo; printf '\033[6n'; read a; echo next; read b; echo got ${#b}"
    ) as terminal:
        await terminal.stdout.receive()
        await terminal.exchange("\n")
        await terminal.wait_for("next")
        await terminal.write("x\n")
        await terminal.wait_for("got 1$")


async def test_a_wait_that_fails_shows_the_screen_as_harmless_text(box):
    async with box.terminal(r"printf '\033]0;title\a\033[31mred\n'; read") as terminal:
        await terminal.wait_for("red")
        with pytest.raises(TimeoutError, match=r"within 0.05 seconds. The screen:\nred$"):
            await terminal.wait_for("blue", timeout=0.05)
        await terminal.write("\n")
        with pytest.raises(NoMatchError, match="before the program ended"):
            await terminal.wait_for("blue", timeout=None)


async def test_only_a_named_terminal_outlives_its_handle(box, name):
    async with Sandbox.attach(box.ticket) as other:
        unnamed = await other.terminal(f"exec -a {name}-unnamed cat")
        async with other.terminal(name=name) as named:
            await named.write("kept=$((6*7))\n")
    async with box.terminal(name=name) as again:
        await again.write("echo is $kept\n")
        await again.wait_for("is 42")
        assert isinstance(await box.process(name), Terminal)
        with pytest.raises(NameTakenError):
            await box.terminal("cat", name=name)
        await again.aclose()
    await box.run(f"while kill -0 {unnamed.pid}; do sleep 0.01; done")
    assert not {name, unnamed.name} & {info.name for info in await box.processes()}


async def test_a_terminal_has_a_commands_variables_but_a_real_editor_and_pager(box):
    script = "echo $TERM/$GIT_EDITOR/$PAGER/$OWN/$LANG $(id -un) $(stat -c %U $(tty)) $PWD"
    script += "; read; cat /proc/$$/oom_score_adj"
    async with box.terminal(script, user="nobody", cwd="/tmp", env={"OWN": "x"}) as terminal:
        await terminal.write("\n")
        await terminal.wait_for("^xterm-256color///x/C.UTF-8 nobody nobody /tmp$")
        await terminal.wait_for("^1000$")


@pytest.mark.parametrize("size", [(0, 24), (80, 1001), (-1, 5), ("80", 24)])
async def test_an_impossible_size_is_refused(box, size):
    with pytest.raises(UsageError, match="columns and rows"):
        await box.terminal("cat", size=size)


async def test_an_editor_in_busybox_with_a_read_only_root_and_an_unknown_user(new_box):
    box = await new_box(foreign_images.busybox(), read_only=True, user="1234")
    async with box.terminal() as terminal:
        await terminal.wait_for(r"\$ $")
        await terminal.write("vi /tmp/note\n")
        await terminal.wait_for("^~")
        await terminal.write("ihello\x1b")
        await terminal.wait_for("^- /tmp/note .Modified")
        await terminal.write(":wq\n")
        await terminal.wait_for(r"\$ \Z")
    assert await box.read_file("/tmp/note") == b"hello\n"


async def test_the_host_engine_has_terminals():
    async with Sandbox.open(engine="host") as box, box.terminal("stty size; cat") as terminal:
        await terminal.wait_for("24 80")
        await terminal.write("\x03")
        assert (await terminal.wait()).exit_code == 130


async def test_the_blocking_wrapper(box, name):
    def use():
        with SyncSandbox.attach(box.ticket) as sync:
            with sync.terminal(BASH, env=PROMPT) as terminal:
                terminal.resize(90, 20)
                terminal.write("stty size\n")
                assert terminal.wait_for(r"(\d+) 90")[1] == "20"
                assert "ready> stty size" in terminal.screen()
            assert terminal.wait().cancelled
            with sync.start("cat", name=name, open_stdin=True) as process:
                process.write("one two")
            assert name in [info.name for info in sync.processes()]
            again = sync.process(name)
            again.stdout.offset = 0
            assert again.stdout.receive() == b"one two"
            again.signal(signal.SIGTERM)
            assert again.wait().signal == signal.SIGTERM
            again.close()

    await asyncio.to_thread(use)
