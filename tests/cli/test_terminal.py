import re
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_network
from threading import Thread

import docker
import pytest

from harness.testing import bash, reply
from tests.cli.driving import records, through

HOSTILE = "\x1b]0;owned\x07\x9b2J[blink]x[/blink]"


@pytest.fixture
def site(project, monkeypatch):
    """On this machine's end of Docker's bridge, since an unlisted loopback port is the sandbox's own."""
    subnet = docker.from_env().api.inspect_network("bridge")["IPAM"]["Config"][0]["Subnet"]
    monkeypatch.setenv("no_proxy", address := str(ip_network(subnet)[1]))
    with ThreadingHTTPServer((address, 0), partial(SimpleHTTPRequestHandler, directory=project)) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield address, server.server_port
        server.shutdown()


@pytest.mark.slow
def test_a_running_call_has_a_live_line_and_no_foreign_text_takes_effect(farhand, model):
    script = f"echo '{HOSTILE}' | tee $'\\e]0;name\\a'; echo $((6 * 7))nd; sleep 600"
    run = farhand.at_terminal("run", "Go", *through(model(reply(HOSTILE, bash(script)))))
    run.expect(r"\d\.\ds echo .*42nd")
    run.type("\x03")
    assert run.wait() == 130
    assert "␛]0;owned␇\\u009b2J[blink]x[/blink]" in run.text
    assert "farhand resume" in run.text
    assert b"\x1b[36m" in run.raw

    diff = farhand.at_terminal("diff", NO_COLOR="1")
    assert diff.wait() == 0
    assert "+␛]0;owned" in diff.text
    assert b"\x1b" not in diff.raw
    echo = farhand.at_terminal("exec", "echo", HOSTILE)
    assert echo.wait() == 0
    assert "␛]0;owned" in echo.text
    for each in (run, diff, echo):
        assert not re.search(rb"\x1b\]|\x07|\xc2\x9b", each.raw)


def test_a_second_ctrl_c_leaves_although_the_sandbox_does_not_answer(farhand, model):
    run = farhand.at_terminal(
        "run", "Go", *through(model(bash("echo $((6 * 7))nd; sleep 600"))), NO_COLOR="1"
    )
    run.expect("42nd")
    (container,) = farhand.containers()
    docker.from_env().api.pause(container)
    run.type("\x03")
    run.expect("farhand resume")
    run.type("\x03")
    assert run.wait() == 130
    assert "Left at once" in run.text
    assert run.raw.rindex(b"\x1b[?25h") > run.raw.rindex(b"\x1b[?25l")
    assert not re.search(rb"\x1b\[[0-9;]*m", run.raw)


@pytest.mark.slow
def test_with_no_list_a_host_is_a_question_only_at_a_terminal(farhand, site):
    address, port = site
    script = f'echo "proxy=$http_proxy."; curl -s http://{address}:{port}/notes.txt'
    asked = farhand.at_terminal("exec", "sh", "-c", script)
    asked.expect(r"Allow it\?")
    asked.type("y\n")
    assert (asked.wait(), "one" in asked.text.split()) == (0, True)

    sealed = farhand.at_terminal("exec", "--network", "none", "sh", "-c", script)
    assert (sealed.wait(), "proxy=." in sealed.text) == (7, True)
    assert farhand("exec", "sh", "-c", script, status=7).out == "proxy=.\n"


def test_a_host_off_the_list_is_a_question_at_a_terminal_and_a_named_refusal_elsewhere(farhand, model, site):
    address, port = site
    fetch = f"curl -s http://{address}:{port}/notes.txt"
    listed = ("--allow-host", "listed.invalid")

    run = farhand.at_terminal("run", "Go", *listed, *through(model(bash(fetch), "Done.")))
    run.expect(rf"reach {address} \(port {port}\). Allow it\?")
    run.type("y\n")
    assert run.wait() == 0
    assert "│ one" in run.text

    piped = farhand("run", "Go", "--json", *listed, *through(model(bash(fetch), "Done.")))
    assert f"--allow-host {address}:{port}" in piped.err
    assert any(each["type"] == "notice" and address in each["text"] for each in records(piped.out))
