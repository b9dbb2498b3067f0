import re
import signal
import socket
import urllib.request

import pytest

SERVE = "python3 -m http.server {0} --bind 127.0.0.1 >/dev/null 2>&1 &"


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read()


@pytest.mark.slow
def test_forward_prints_each_address_and_runs_until_stopped_or_the_sandbox_ends(farhand):
    box = farhand("sandbox", "up", "--workspace", ".", "--max-lifetime", "1h").out.strip()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "already in use" in farhand("forward", "--sandbox", box, f"{port}:80", status=2).err
        forward = farhand.start("forward", "--sandbox", box[:6], str(port), "0:9")
        served, unserved = (re.match(r"\S+", forward.stdout.readline().decode())[0] for _ in range(2))
    assert unserved != served != f"http://127.0.0.1:{port}"
    farhand("exec", "--sandbox", box, "sh", "-c", SERVE.format(port))
    assert f"Port {port} is listening.\n".encode() in iter(forward.stderr.readline, b"")
    assert fetch(f"{served}/notes.txt") == b"one\n"
    forward.send_signal(signal.SIGINT)
    assert forward.wait() == 130

    forward = farhand.start("forward", "--sandbox", box, str(port))
    assert (
        forward.stdout.readline().decode()
        == f"http://127.0.0.1:{port} leads to port {port} of the sandbox.\n"
    )
    farhand("sandbox", "rm", box)
    assert b"is gone" in forward.communicate()[1]
    assert forward.returncode == 1


def test_what_is_no_port_is_refused_before_anything_starts(farhand):
    assert "'1:70000' is not a port" in farhand("forward", "--sandbox", "none", "80", "1:70000", status=2).err
