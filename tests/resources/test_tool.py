"""A scripted model at a terminal."""

import asyncio
import os
import sys

import pytest

from harness import Agent
from harness.testing import ScriptedModel, bash, call
from harness.tools import ToolRegistry, default_tools
from harness.tools.keys import encode_keys
from tests import foreign_images
from tests.agent.watching import newest
from tests.tools import calls
from tests.tools.test_in_a_sandbox import use

BUGGY = (
    "def mean(numbers):\n    total = sum(numbers)\n    return total / (len(numbers) - 2)\n\nmean([40, 2])\n"
)
LOGIN = """import getpass, time
time.sleep(0.3)
word = getpass.getpass()
time.sleep(0.3)
open("login.txt", "w").write(word[::-1])
input("Welcome. Go on?\\n")
"""
HISTORY = """git init -q . && git config user.name T && git config user.email t@example.invalid
for n in one two three; do echo $n >$n; git add $n; git commit -qm $n; done"""
KILLED_HOST = """
import asyncio, sys
from harness import Agent, SandboxSpec
from harness.testing import ScriptedModel, call

start = call("Terminal", name="t", command=sys.argv[1], keys="first<Enter>", wait=100)
asyncio.run(Agent(ScriptedModel([start]), session="s", sandbox=SandboxSpec(engine="host")).run("Go"))
"""


def terminal(name, **arguments):
    # Long enough for a loaded machine. A screen that settles comes back much sooner.
    return call("Terminal", name=name, **{"wait": 60, **arguments})


async def step(box, name, **arguments):
    registry = ToolRegistry(default_tools(shell=box.environment.shell))
    return calls.text(
        await use(box, calls.call("Terminal", name=name, **{"wait": 60, **arguments}), registry)
    )


async def test_a_model_debugs_with_pdb_and_answers_a_password_prompt(project, sessions):
    (project / "buggy.py").write_text(BUGGY)
    (project / "login.py").write_text(LOGIN)
    model = ScriptedModel(
        [
            terminal("debug", command="python3 -m pdb -c continue buggy.py"),
            terminal("debug", keys="p total, numbers\n"),
            terminal("login", command="python3 login.py", keys="sesame<Enter>"),
            terminal("login", keys="<C-c>"),
            "Done.",
        ]
    )
    outcome = await Agent(model, workspace=project).run("Debug it.")
    stopped, printed, welcomed, ended = map(newest, model.requests[1:5])
    assert "-> return total / (len(numbers) - 2)\n(Pdb)\n[Waiting for keys (pid " in stopped
    assert "(Pdb) p total, numbers\n(42, [40, 2])\n(Pdb)\n[Waiting" in printed
    assert welcomed.startswith("Password:\nWelcome. Go on?\n[Waiting")
    assert "KeyboardInterrupt\n[Ended. Killed by signal 2 (SIGINT).]" in ended
    assert "+emases" in outcome.patch


@pytest.mark.slow
async def test_a_model_finishes_an_interactive_rebase_in_vi(box, new_box, name, sessions):
    busybox = await (await new_box(foreign_images.busybox())).read_file("/bin/busybox")
    await box.write_file(f"/tmp/{name}/vi", busybox, mode=0o755)
    there = f"cd /tmp/{name} && "
    model = ScriptedModel(
        [
            bash(there + HISTORY),
            terminal(name, command=f"{there} GIT_EDITOR=./vi git rebase -i HEAD~2"),
            terminal(name, keys="<Down>cwsquash<Esc>"),
            terminal(name, keys=":wq<Enter>"),
            terminal(name, keys="dGiboth"),
            terminal(name, keys="<Esc>:wq<Enter>"),
            bash(there + "git log --format=%s"),
            "Done.",
        ]
    )
    await Agent(model, sandbox=box, workspace=False).run("Squash.")
    plan, edited, message, _, done, log = map(newest, model.requests[2:])
    assert plan.startswith("pick ")
    assert plan.endswith("Cursor: line 1, column 1.]")
    assert edited.splitlines()[1].startswith("squash ")
    assert "This is a combination of 2 commits" in message
    assert done.endswith("Successfully rebased and updated refs/heads/master.\n[Ended. Exit code 0.]")
    assert log == "both\none\n[Exit code 0.]"


async def test_a_call_waits_through_silent_work_and_shows_new_lines_that_scrolled_off(box, name):
    await step(box, name, command="PS1='> ' exec bash --norc")
    shown = await step(box, name, keys="sleep 0.4; seq 60<Enter>")
    assert shown.splitlines()[:-1] == ["> sleep 0.4; seq 60", *map(str, range(1, 61)), ">"]
    flood = await step(box, name, keys="seq 200000<Enter>")
    assert flood.startswith("[... earlier lines scrolled off ...]\n1998")
    assert "Nothing new after 0.1 s" in await step(box, name, wait=0.1)
    assert "Not settled after 0.3 s" in await step(box, name, keys="sleep 600\n", wait=0.3)
    assert "Leave `command` out" in await step(box, name, command="cat", keys="x")
    await (await box.process(name)).aclose()
    assert "Give `command`" in await step(box, name, keys="x")


async def test_a_full_screen_program_keeps_what_it_drew_before_more_than_the_sandbox_keeps(box, name):
    script = r"""
print("\033[?1049h\033[HHeader 日本語 e\u0301", end="")
for n in range(1500):
    print("\033[3;1H" + "\033[1m" * 250 + f"frame {n}", end="")
print(flush=True)
input()
"""
    await box.write_file(f"/tmp/{name}.py", script)
    shown = await step(box, name, command=f"python3 /tmp/{name}.py")
    assert shown.startswith("Header 日本語 e\u0301\n\nframe 1499\n[Waiting")
    assert shown.endswith("Cursor: line 4, column 1.]")
    assert (await step(box, name, keys="<Enter>")).endswith("frame 1499\n[Ended. Exit code 0.]")


async def test_a_screen_that_is_still_blank_has_not_settled(box, name):
    slow = r"stty raw; printf '\033[H\033[2J'; sleep 0.4; printf drawn; cat"
    assert (await step(box, name, command=slow)).startswith("drawn\n[Waiting")


async def test_a_model_finishes_an_interactive_rebase_in_the_default_images_editor(box, name, sessions):
    there = f"cd /tmp/{name} && "
    model = ScriptedModel(
        [
            bash(f"mkdir /tmp/{name} && {there}{HISTORY}"),
            terminal(name, command=f"{there}git rebase -i HEAD~2"),
            terminal(name, keys=f"<Down>{'<Delete>' * 4}fixup<C-o><Enter><C-x>"),
            bash(f"{there}git log --format=%s"),
            "Done.",
        ]
    )
    await Agent(model, sandbox=box, workspace=False).run("Squash.")
    plan, done, log = map(newest, model.requests[2:])
    assert "GNU nano" in plan
    assert done.endswith("Successfully rebased and updated refs/heads/master.\n[Ended. Exit code 0.]")
    assert log == "two\none\n[Exit code 0.]"


async def test_a_program_that_asks_for_the_cursor_gets_an_answer(box, name):
    ask = r"stty -echo; printf '\033[7;999H\033[6n\033[H'; read -d R reply; echo ${reply#*[}"
    assert await step(box, name, command=ask) == "7;120\n[Ended. Exit code 0.]"


async def test_an_image_with_no_shell(new_box):
    box = await new_box(foreign_images.no_shell())
    assert await step(box, "t", command="echo 'a  b'") == "a  b\n[Ended. Exit code 0.]"
    assert "Could not start: absent" in await step(box, "t", command="absent")
    with pytest.raises(ValueError, match="no shell"):
        await box.terminal()


@pytest.mark.slow
async def test_keys_are_typed_once_when_the_host_is_killed_under_the_call(tmp_path, sessions):
    os.mkfifo(pipe := tmp_path / "pipe")
    program = f'read -p "? " a; echo >{pipe}; cat {pipe}; read -p "? " b; echo "got $a $b"'
    host = await asyncio.create_subprocess_exec(sys.executable, "-c", KILLED_HOST, program)
    await asyncio.to_thread(pipe.read_text)
    host.kill()
    await host.wait()
    await asyncio.to_thread(pipe.write_text, "")
    model = ScriptedModel([terminal("t", keys="second<Enter>"), "Done."])
    await Agent(model, session="s", resume=True).run()
    assert "got first second\n[Ended. Exit code 0.]" in newest(model.requests[1])


@pytest.mark.parametrize(
    ("keys", "sent"),
    [
        ("a\nb\r\n<Enter><cr>", b"a\rb\r\r\r"),
        ("<C-c><ctrl+D><Ctrl-Z><C-[><C-\\>\x03", b"\x03\x04\x1a\x1b\x1c\x03"),
        ("<Esc><Up><F1><F12><M-x><BS>", b"\x1b\x1bOA\x1bOP\x1b[24~\x1bx\x7f"),
        ("<div> a<b <lt>Esc> ^C \\n é", "<div> a<b <Esc> ^C \\n é".encode()),
    ],
)
def test_keys(keys, sent):
    assert b"".join(encode_keys(keys)) == sent


@pytest.mark.parametrize("wrong", [{"name": ""}, {"name": "a\nb"}, {"wait": 601}, {"keys": "x" * 300_000}])
def test_a_bad_call_does_not_run(wrong):
    assert calls.REGISTRY.translate(calls.call("Terminal", **{"name": "t", **wrong})).reason.startswith(
        "Nothing"
    )
