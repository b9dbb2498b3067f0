"""Credentials and retries, against a server on loopback that misbehaves as no real cluster will on demand."""

import socket
import sys
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from harness.sandbox import list_sandboxes
from harness.sandbox.errors import EngineError, EngineUnavailableError
from tests.kubernetes.node import kubeconfig

PLUGIN = """
import json, pathlib, sys
runs = pathlib.Path(sys.argv[1])
runs.write_text(runs.read_text() + "x")
status = {"token": runs.read_text(), "expirationTimestamp": "2999-01-01T00:00:00Z"}
kind = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
print(json.dumps({**kind, "status": status}))
"""
NO_PODS = {"metadata": {}, "items": []}


@asynccontextmanager
async def api_server(folder, answer, user=None):
    """Yields a function that lists its sandboxes."""

    async def handle(request):
        return answer(request)

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    path = folder / "kubeconfig"
    path.write_text(
        kubeconfig(f"http://127.0.0.1:{runner.addresses[0][1]}", "", user or {"token": "t"}, "mine")
    )
    try:
        yield lambda: listing(path)
    finally:
        await runner.cleanup()


def listing(path, **options):
    return list_sandboxes("kubernetes", engine_options={"kubeconfig": str(path), **options})


async def test_plugin_runs_once_and_again_when_its_token_is_refused(tmp_path):
    runs, valid = tmp_path / "runs", ["Bearer x"]
    runs.touch()
    arguments = ["-c", PLUGIN, str(runs)]
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": sys.executable, "args": arguments}

    def answer(request):
        assert request.path == "/api/v1/namespaces/mine/pods"
        is_valid = request.headers["Authorization"] in valid
        return web.json_response(
            NO_PODS if is_valid else {"message": "Unauthorized"}, status=200 if is_valid else 401
        )

    async with api_server(tmp_path, answer, {"exec": plugin}) as sandboxes:
        assert (await sandboxes(), await sandboxes(), runs.read_text()) == ([], [], "x")
        valid[:] = ["Bearer xx"]
        assert (await sandboxes(), runs.read_text()) == ([], "xx")
        valid.clear()
        with pytest.raises(EngineError, match=r"Unauthorized\. Log in"):
            await sandboxes()


async def test_busy_server_and_dropped_connection_are_tried_again_and_all_pages_read(tmp_path):
    faults = ["busy", "drop"]

    def answer(request):
        match faults and faults.pop():
            case "busy":
                return web.Response(status=429, text="Too many requests")
            case "drop":
                request.transport.abort()
        page = int(request.query.get("continue", 1))
        metadata = {"labels": {"farhand.sandbox": str(page)}, "creationTimestamp": "2027-01-01T00:00:00Z"}
        rest = {"spec": {"containers": [{"name": "sandbox", "image": "i"}]}, "status": {}}
        pods = [{"metadata": {**metadata, "name": name}, **rest} for name in (f"farhand-{page}", "a-copy")]
        return web.json_response({"metadata": {"continue": "2" if page == 1 else ""}, "items": pods})

    async with api_server(tmp_path, answer) as sandboxes:
        assert [info.id for info in await sandboxes()] == ["1", "2"]


async def test_cluster_that_cannot_be_found_or_reached_is_a_plain_error(tmp_path):
    path = tmp_path / "kubeconfig"
    with pytest.raises(EngineUnavailableError, match="no kubeconfig at"):
        await listing(path)
    path.write_text("users:\n- token: [secret\n")
    with pytest.raises(EngineUnavailableError, match="not valid YAML") as caught:
        await listing(path)
    assert "secret" not in str(caught.value)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        server = f"http://127.0.0.1:{silent.getsockname()[1]}"
        path.write_text(kubeconfig(server, "", {"token": "t"}))
        with pytest.raises(EngineUnavailableError, match="name absent"):
            await listing(path, context="absent")
        with pytest.raises(EngineUnavailableError, match=f"Cannot reach Kubernetes at {server}"):
            await listing(path)


async def test_first_of_several_kubeconfigs_chooses_the_context(tmp_path):
    async with api_server(tmp_path, lambda request: web.json_response(NO_PODS)):
        (tmp_path / "empty").touch()
        (tmp_path / "later").write_text("\ufeffcurrent-context: other\r\n")
        paths = ":".join(str(tmp_path / name) for name in ("missing", "empty", "kubeconfig", "later"))
        assert await listing(paths) == []
