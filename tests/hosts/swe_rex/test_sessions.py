"""Each call has an event loop of its own, as SWE-agent's calls do."""

import asyncio

import pytest
from swerex import exceptions
from swerex.runtime import abstract as rex

from harness.integrations.swe_rex.output import KEPT_BYTES, SessionOutput


@pytest.fixture
def runtime(deployment):
    asyncio.run(deployment.runtime.create_session(rex.CreateBashSessionRequest()))
    yield deployment.runtime
    asyncio.run(deployment.runtime.close())


@pytest.fixture
def act(runtime):
    def run(command, **options):
        return asyncio.run(
            runtime.run_in_session(rex.BashAction(command=command, **({"timeout": 30} | options)))
        )

    return run


@pytest.fixture
def interrupt(runtime):
    return lambda **options: asyncio.run(runtime.run_in_session(rex.BashInterruptAction(**options)))


def test_state_carries_over_and_output_is_exact(act):
    act("cd /tmp; X=1\n\n# A comment\nf() { printf '\\n %s' \"$@\"; }")
    for script, printed in {
        "pwd; f $X >&2": "/tmp\n\n 1",
        "cat <<'E'\n\ttab é! \\ '\nE": "\ttab é! \\ '\n",
        f"printf %s {'x' * 20_000} | wc -c": "20000\n",
        "test -t 0 && printf '\\033[31mred\\033[0m'": "red",
        "seq 300000": "".join(f"{number}\n" for number in range(1, 300_001)),
        'PS1="(venv) $PS1"; env >/dev/null': "",
        "": "",
    }.items():
        assert act(script).output == printed
    assert act("echo $PS1; false", check="silent").exit_code == 1


def test_each_kind_of_check(act):
    assert act("(exit 3)", check="silent").exit_code == 3
    assert act("(exit 3)", check="ignore").exit_code is None
    with pytest.raises(exceptions.NonZeroExitCodeError, match=r"(?s)^Why: .* 3\..*said"):
        act("echo s'a'id; (exit 3)", error_msg="Why")
    with pytest.raises(exceptions.BashIncorrectSyntaxError) as error:
        act("X=ran\nif true; then")
    assert "syntax error" in error.value.extra_info["bash_stderr"]
    assert act("echo $X").output == "\n"


def test_an_interactive_program_has_the_session_s_state(act):
    act("export N=6")
    typing = {"is_interactive_command": True, "expect": ["never", ">>> "]}
    for _ in range(2):
        assert act("python3 -q", **typing).expect_string == ">>> "
        assert act("import os; int(os.environ['N']) * 7", **typing).output == "42"
        act("quit()\n", is_interactive_quit=True)
        assert act("echo back").output == "back\n"


def test_a_command_that_prints_what_is_expected_returns_while_it_runs(act):
    seen = act("echo ready; read line; echo got $line", expect=["rea.y\r\n"], check="ignore")
    assert (seen.output, seen.expect_string) == ("", "rea.y\r\n")
    assert act("it", is_interactive_command=True).output == "got it"


@pytest.mark.parametrize("program", ["sleep 99", "while :; do :; done", "(trap '' INT TSTP; sleep 99)"])
def test_an_interrupt_ends_a_command_that_timed_out(act, interrupt, program):
    act(f"X=kept; echo before; echo go; {program}", expect=["before"], check="ignore")
    with pytest.raises(exceptions.CommandTimeoutError):
        act("", is_interactive_command=True, timeout=0.2)
    assert "go" in interrupt().output
    assert act("echo $X").output.removeprefix("Killed\n") == "kept\n"


def test_neither_a_missed_nor_a_needless_interrupt_shifts_later_results(act, interrupt):
    with pytest.raises(exceptions.CommandTimeoutError):
        act("read line; (exit 9)", timeout=0.1)
    interrupt()
    interrupt()
    with pytest.raises(exceptions.CommandTimeoutError):
        act("until [ -e /tmp/go$$ ]; do sleep 0.3; touch /tmp/go$$; done; (exit 9)", timeout=0.1)
    assert act("echo next").output == "next\n"


def test_sessions_are_apart_and_known_by_name(runtime, act):
    asyncio.run(
        runtime.write_file(rex.WriteFileRequest(path="/tmp/rc", content="X=2; PS1=x PROMPT_COMMAND="))
    )
    other = rex.CreateBashSessionRequest(session="other", startup_source=["/tmp/rc"])
    asyncio.run(runtime.create_session(other))
    assert (act("echo $X").output, act("echo $X", session="other").output) == ("\n", "2\n")
    with pytest.raises(exceptions.SessionExistsError):
        asyncio.run(runtime.create_session(other))
    with pytest.raises(exceptions.SwerexException, match="exited"):
        act("exit", session="other")
    asyncio.run(runtime.close_session(rex.CloseBashSessionRequest(session="other")))
    with pytest.raises(exceptions.SessionDoesNotExistError):
        act("true", session="other")


def test_a_flood_keeps_its_start_and_its_end():
    output = SessionOutput()
    for chunk in (b"first", *[bytes(1 << 20)] * 100, b"last!"):
        output.append(chunk)
    text = output.take(["!"], None).text
    assert (text[:5], text[-4:], "left out" in text) == ("first", "last", True)
    assert len(text) < 4 * KEPT_BYTES
