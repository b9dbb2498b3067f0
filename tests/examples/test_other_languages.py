"""Clients with no Python in them, against `farhand sandbox up --json`."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from harness.sandbox.transport.routes import SocketStream, Splicer
from tests.cli.driving import Farhand

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture
def sandbox(tmp_path, farhand_home):
    with closing(Farhand(tmp_path)) as farhand:
        yield json.loads(farhand("sandbox", "up", "--json").out)


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """Ruby, from the .proto that the wheel holds."""
    plugin = shutil.which("grpc_ruby_plugin")
    assert plugin, "This needs Debian's packages: apt-get install ruby-grpc ruby-grpc-tools"
    folder = tmp_path_factory.mktemp("ruby")
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "build", "--quiet", "--wheel", "--out-dir", folder, CHECKOUT], check=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extract("harness/proto/farhand/v1/sandbox.proto", folder)
    outputs = ["--ruby_out=.", "--grpc_out=.", f"--plugin=protoc-gen-grpc={plugin}"]
    subprocess.run(
        ["protoc", "-Iharness/proto", *outputs, "farhand/v1/sandbox.proto"], cwd=folder, check=True
    )
    return folder


@pytest.fixture
def ruby(generated, tmp_path):
    def argv(sandbox, script):
        (about := tmp_path / "sandbox.json").write_text(json.dumps(sandbox))
        return ["ruby", "-I", generated, CHECKOUT / "examples/ruby_client/run.rb", about, script]

    return argv


def run(argv, **options):
    done = subprocess.run(argv, capture_output=True, timeout=60, **options)
    return done.returncode, done.stdout, done.stderr


def test_ruby_gets_a_commands_exact_bytes_and_its_exit_code(ruby, sandbox):
    assert run(ruby(sandbox, r"printf 'é\377'; echo bad >&2; exit 3")) == (3, b"\xc3\xa9\xff", b"bad\n")


def test_ruby_is_refused_with_another_token(ruby, sandbox, tmp_path):
    (tmp_path / "token").write_text("wrong")
    status, out, err = run(ruby(sandbox | {"token_file": str(tmp_path / "token")}, "echo ran"))
    assert (status, out) == (125, b"")
    assert err.startswith(b"16:")  # UNAUTHENTICATED


async def test_ruby_runs_a_command_once_across_a_dropped_connection(ruby, sandbox):
    host, port = sandbox["endpoint"].split(":")
    connections = []

    async def dial():
        reader, writer = await asyncio.open_connection(host, port)
        connections.append(writer)
        return SocketStream(reader, writer)

    splicer = Splicer(dial)
    async with await asyncio.start_server(splicer.accept, "127.0.0.1") as server:
        through = sandbox | {"endpoint": f"127.0.0.1:{server.sockets[0].getsockname()[1]}"}
        argv = ruby(through, "echo ran >> log; echo begun; sleep 2; cat log")
        client = await asyncio.create_subprocess_exec(*argv, stdout=subprocess.PIPE)
        try:
            assert await client.stdout.readline() == b"begun\n"
            connections[0].transport.abort()
            assert (await client.stdout.read(), await client.wait()) == (b"ran\n", 0)
            assert len(connections) == 2
        finally:
            await splicer.close()


def test_grpcurl_checks_health_and_lists_services_with_no_proto_file(sandbox):
    folder = CHECKOUT / ".cache/grpcurl"
    subprocess.run([CHECKOUT / "scripts/conda-install", folder, "grpcurl"], check=True)
    variables = {**os.environ, "TOKEN": Path(sandbox["token_file"]).read_text()}

    def grpcurl(*words, header="authorization: Bearer ${TOKEN}"):
        options = ["-plaintext", "-expand-headers", "-H", header]
        return run([folder / "bin/grpcurl", *options, sandbox["endpoint"], *words], env=variables)

    assert json.loads(grpcurl("grpc.health.v1.Health/Check")[1]) == {"status": "SERVING"}
    assert b"farhand.v1.SandboxService" in grpcurl("list")[1].split()
    assert b"rpc Operate ( stream" in grpcurl("describe", "farhand.v1.SandboxService")[1]
    assert b"Unauthenticated" in grpcurl("list", header="other: header")[2]
