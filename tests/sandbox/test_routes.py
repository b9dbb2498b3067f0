import asyncio
import contextlib
import os
import socket
import struct
import threading
from types import SimpleNamespace

import docker as docker_py
import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.errors import UsageError
from harness.sandbox import Sandbox, SandboxLostError, SandboxSpec, serve_endpoint
from harness.sandbox.engines.docker import sockets
from harness.sandbox.engines.docker.daemon import Daemon
from harness.sandbox.engines.docker.stream import ProcessStream
from harness.sandbox.transport.routes import DirectRoute
from sandbox_agent.wire import sandbox_pb2 as wire
from sandbox_agent.wire.sandbox_pb2_grpc import SandboxServiceStub
from tests.sandbox.engine import wait_for_file


@contextlib.contextmanager
def listening(path):
    with socket.socket(socket.AF_UNIX) as server, contextlib.chdir(path.parent):
        server.bind(path.name)
        server.listen()
        server.setblocking(False)
        yield server


def test_a_link_in_the_socket_s_place_is_never_followed(tmp_path):
    with (
        listening(tmp_path / "agent") as agent,
        listening(tmp_path / "other"),
        contextlib.closing(DirectRoute(tmp_path / "agent")) as route,
        socket.socket(socket.AF_UNIX) as client,
    ):
        address = route.address()
        (tmp_path / "agent").unlink()
        (tmp_path / "agent").symlink_to("other")
        with pytest.raises(OSError, match="not a socket"):
            route.address()
        client.connect(address)
        agent.accept()[0].close()


@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(max_size=20))), st.integers(1, 30))
def test_docker_s_frames_are_read_wherever_they_are_split(frames, step):
    raw = b"".join(struct.pack(">BxxxL", stream, len(data)) + data for stream, data in frames)
    pieces = iter([raw[start : start + step] for start in range(0, len(raw), step)])

    async def receive():
        return next(pieces, b"")

    async def read():
        stream = ProcessStream(SimpleNamespace(receive=receive, send=None, aclose=None), next(pieces, b""))
        stdout = b""
        while data := await stream.receive():
            stdout += data
        return stdout, stream.stderr

    assert asyncio.run(read()) == tuple(b"".join(data for of, data in frames if of == n) for n in (1, 2))


async def test_a_dropped_tunnel_is_reopened_and_the_command_runs_once(new_box, busybox):
    box = await new_box(busybox, route="tunnel")
    running = asyncio.create_task(
        box.run("echo ran >> /count; until [ -e /go ]; do sleep 0.01; done; cat /count")
    )
    await wait_for_file(box, "/count")
    # Processes from `docker exec` have no parent inside the container.
    relays = "grep -l '^PPid:.0$' /proc/[0-9]*/status | cut -d/ -f3 | grep -vx 1"
    before = set((await box.run(relays)).stdout.split())
    assert before
    await box.run(f"kill -9 $({relays})")
    await box.write_file("/go", "")
    assert (await running).stdout == b"ran\n"
    assert not before & set((await box.run(relays)).stdout.split())


async def test_direct_is_chosen_here_and_the_tunnel_serves_whoever_lacks_the_folder(new_box, busybox):
    box = await new_box(busybox)
    assert box.route == "direct"
    sockets.SocketFolder(box.id).remove()
    async with Sandbox.attach(box.ticket) as other:
        assert (other.route, (await other.run("echo ok")).stdout) == ("tunnel", b"ok\n")


@pytest.mark.parametrize(
    ("info", "runtime", "words"),
    [
        ({"OperatingSystem": "Docker Desktop"}, None, "virtual"),
        ({"KernelVersion": "6.10.14-linuxkit"}, None, "virtual"),
        ({}, "runsc", "kernel of its own"),
        ({"DefaultRuntime": "io.containerd.kata.v2"}, None, "kernel of its own"),
        ({"SecurityOptions": ["name=seccomp,profile=default", "name=selinux"]}, None, "keeps containers out"),
    ],
)
def test_what_rules_out_the_direct_route(info, runtime, words):
    daemon = Daemon(None, None)
    assert sockets.direct_obstacle(daemon, SandboxSpec()) is None
    daemon.info.update(info)
    assert words in sockets.direct_obstacle(daemon, SandboxSpec(runtime=runtime))


async def test_a_forced_route_that_cannot_work_is_refused(busybox):
    with pytest.raises(UsageError, match="direct route cannot work"):
        await Sandbox.create(busybox, route="direct", runtime="runsc")


def test_only_a_listener_in_a_private_folder_passes_for_a_living_sandbox(monkeypatch, tmp_path):
    monkeypatch.setattr(sockets, "_root", lambda: tmp_path)
    folder = sockets.SocketFolder("a")
    assert not folder.has_listener()
    folder.make()
    with listening(tmp_path / "elsewhere"):
        folder.socket.symlink_to(tmp_path / "elsewhere")
        assert not folder.has_listener()
    folder.socket.unlink()
    with listening(folder.socket):
        assert folder.has_listener()
        folder.shared.parent.chmod(0o755)
        assert not folder.has_listener()
        folder.shared.parent.chmod(0o700)
    assert not folder.has_listener()


async def test_sweep_takes_only_old_folders_where_no_agent_listens(monkeypatch, tmp_path):
    monkeypatch.setattr(sockets, "_root", lambda: tmp_path)
    folders = served, dead, starting = [sockets.SocketFolder(name) for name in "abc"]
    for folder in folders:
        folder.make()
    for folder in (served, dead):
        os.utime(folder.shared.parent, (0, 0))
    with listening(served.socket):
        sockets.sweep_folders()
    assert [served.exists(), dead.exists(), starting.exists()] == [True, False, True]


async def test_no_docker_request_is_made_on_the_loop(new_box, busybox, monkeypatch):
    threads, real = set(), docker_py.APIClient.send

    def send(*arguments, **options):
        threads.add(threading.current_thread())
        return real(*arguments, **options)

    monkeypatch.setattr(docker_py.APIClient, "send", send)
    box = await new_box(busybox, route="tunnel", keep=True)
    await box.stop()
    await (await Sandbox.attach(box.ticket, restart=True)).destroy()
    assert threads
    assert threading.current_thread() not in threads


async def test_a_plain_grpc_client_works_through_an_endpoint(routed_box):
    async with serve_endpoint(routed_box.ticket) as endpoint:
        assert endpoint.token_file.stat().st_mode & 0o777 == 0o600
        async with grpc.aio.insecure_channel(endpoint.address, [("grpc.enable_http_proxy", 0)]) as channel:
            operate = SandboxServiceStub(channel).Operate
            call = operate(metadata=[("authorization", f"Bearer {endpoint.token_file.read_text()}")])
            await call.write(wire.OperateRequest(hello=wire.Hello(protocol_versions=[1])))
            assert (await call.read()).welcome.boot_id == routed_box.operations.boot_id
            assert await operate().code() == grpc.StatusCode.UNAUTHENTICATED
    assert not endpoint.token_file.exists()


async def test_an_endpoint_with_no_client_lets_the_lease_end(new_box, busybox):
    box = await new_box(busybox)
    async with serve_endpoint(box.ticket) as endpoint:
        box.set_lease(0.1)
        await box.detach()
        assert "lease" in await endpoint.wait()
    with pytest.raises(SandboxLostError):
        async with serve_endpoint(box.ticket):
            pass
