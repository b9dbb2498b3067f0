import json
import random
import secrets
import signal
import tempfile
from pathlib import Path

import docker
import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from harness import SandboxSpec
from harness.sandbox import saved_tickets
from harness.sandbox.ticket import Ticket
from sandbox_agent.shared.token import token_metadata
from tests import foreign_images
from tests.cli.driving import records
from tests.images.registries import registry


def test_exec_passes_bytes_and_the_exit_code_through(farhand):
    data = random.Random(1).randbytes(3 << 20)
    script = 'cat; ls; echo "$MINE$OPENAI_API_KEY" $(id -u) >&2; exit 7'
    options = ("--env", "MINE", "--env", farhand.mark, "--user", "4321", "--route", "tunnel")
    done = farhand(
        "exec", *options, "sh", "-c", script, stdin=data, status=7, MINE="mine", OPENAI_API_KEY="k"
    )
    assert (done.stdout, done.err) == (data, "mine 4321\n")
    assert farhand.containers() == []


@pytest.mark.parametrize(("ending", "status"), [("signal", 130), ("closed pipe", 141)])
def test_exec_streams_and_leaves_no_container_when_cut_short(farhand, ending, status):
    running = farhand.start("exec", "--", "yes")
    assert running.stdout.readline() == b"y\n"
    assert len(farhand.containers()) == 1
    if ending == "signal":
        running.send_signal(signal.SIGINT)
    else:
        running.stdout.close()
    assert (running.wait(), running.stderr.read()) == (status, b"")
    assert farhand.containers() == []


@pytest.mark.slow
def test_a_sandbox_that_is_up_serves_exec_cp_and_grpc(farhand, project, farhand_home):
    up = json.loads(farhand("sandbox", "up", "--json", "--workspace", ".", "--route", "tunnel").out)
    box, token_file = up["id"][:8], Path(up["token_file"])
    for secret in (token_file, farhand_home / "tickets" / up["id"]):
        assert secret.stat().st_mode & 0o077 == 0
    with grpc.insecure_channel(up["endpoint"], [("grpc.enable_http_proxy", 0)]) as channel:
        health = HealthStub(channel).Check(
            HealthCheckRequest(), metadata=token_metadata(token_file.read_text())
        )
    assert health.status == HealthCheckResponse.SERVING

    farhand("sandbox", "cp", "notes.txt", f"{box}:/tmp/in.txt")
    farhand("exec", "--sandbox", box, "sh", "-c", "cat notes.txt /tmp/in.txt > both.txt")
    farhand("sandbox", "cp", f"{box}:both.txt", ".")
    assert (project / "both.txt").read_text() == "one\none\n"
    assert "absent" in farhand("sandbox", "cp", f"{box}:absent", ".", status=1).err
    assert "absent" in farhand("exec", "--sandbox", box, "absent", status=127).err
    farhand("exec", "--sandbox", box, "--timeout", "0.1", "sleep", "9", status=124)
    assert up["id"] in [each["id"] for each in records(farhand("sandbox", "list", "--json").out)]

    farhand("sandbox", "rm", box)
    assert farhand.containers() == []
    farhand("exec", "--sandbox", box, "true", status=125)


def test_prune_removes_what_has_ended_and_spares_what_runs(farhand, farhand_home):
    # The host engine looks only in TMPDIR, so no other test's sandboxes are pruned.
    farhand.env["TMPDIR"] = farhand.cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
    box = farhand("sandbox", "up", FARHAND_ENGINE="host").out.strip()
    farhand.cleanup.callback(farhand, "sandbox", "rm", box)
    ticket = Ticket.issue(SandboxSpec(engine="host"))
    saved_tickets.save(ticket.id, ticket.encode())
    farhand("sandbox", "prune", "--engine", "host")
    assert saved_tickets.ids() == [box]
    assert farhand("exec", "--sandbox", box, "echo", "alive").out == "alive\n"


@pytest.mark.slow
def test_an_image_is_built_from_a_dockerfile_then_listed_and_checked(farhand, project):
    name, word = f"cli-test:{secrets.token_hex(4)}", secrets.token_hex(4)
    (project / "Dockerfile").write_text(f"FROM {foreign_images.busybox()}\nARG WORD\nENV WORD=$WORD\n")
    build = farhand.at_terminal("image", "build", "-f", ".", "--build-arg", f"WORD={word}", "--tag", name)
    assert build.wait() == 0
    api = docker.from_env().api
    farhand.cleanup.callback(api.remove_image, api.inspect_image(name)["Id"], force=True)
    assert "Building" in build.text
    assert f"WORD={word}" in api.inspect_image(name)["Config"]["Env"]
    assert name in farhand("image", "list").out
    assert "There is no bash" in farhand("image", "check", name).out


@pytest.mark.slow
def test_a_baked_image_is_pushed_with_the_runtime(farhand, tmp_path):
    api = docker.from_env().api
    with registry(tmp_path) as address:
        options = ("--from", foreign_images.busybox(), "--bake", "--push", f"{address}/team")
        names = farhand("image", "build", *options).out.split()
        for name in names:
            farhand.cleanup.callback(api.remove_image, name)
        assert [name.rpartition(":")[0] for name in names] == [
            f"{address}/team/farhand-{kind}" for kind in ("baked", "runtime")
        ]
        assert all(api.inspect_distribution(name)["Descriptor"]["digest"] for name in names)
