"""Whole images move however long the engine takes, and whatever credential helper has gone missing."""

import json
import secrets
import select
import socket
import socketserver
import threading
import time
from contextlib import closing, contextmanager

import docker
import pytest
import requests

from harness import images
from harness.images import layers
from harness.images.catalog import engine_architecture
from harness.images.progress import silent

PATIENCE = 0.05


@contextmanager
def slow_client(api, path):
    """A client whose timeout is shorter than the relay, between it and the engine, holds back each answer."""
    engine_path = api.get_adapter(api.base_url).socket_path

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as engine:
                engine.connect(engine_path)
                while data := (source := select.select([self.request, engine], [], [])[0][0]).recv(1 << 20):
                    if source is engine:
                        time.sleep(4 * PATIENCE)
                    (self.request if source is engine else engine).sendall(data)

    with socketserver.ThreadingUnixStreamServer(str(path), Relay) as server:
        server.daemon_threads, server.handle_error = True, lambda *_: None  # The client may hang up.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with closing(docker.APIClient(f"unix://{path}", api.api_version, timeout=PATIENCE)) as client:
                yield client
        finally:
            server.shutdown()


def test_a_load_outlasts_the_client_s_timeout(api, own_images, tmp_path):
    (tmp_path / "tree").mkdir()
    own_images.append(name := f"farhand-test-slow:{secrets.token_hex(4)}")
    with slow_client(api, tmp_path / "s") as slow:
        layers.load(slow, name, [layers.pack(tmp_path / "tree")], engine_architecture(api), {}, silent)
        with pytest.raises(requests.Timeout):  # Other requests keep theirs.
            slow.ping()
    assert api.images(name)


@pytest.fixture(params=["credsStore", pytest.param("credHelpers", marks=pytest.mark.slow)])
def without_its_helper(request, monkeypatch, tmp_path, dead_port):
    """A client whose settings name a credential helper that is not installed."""
    helper = "gone" if request.param == "credsStore" else {f"127.0.0.1:{dead_port}": "gone"}
    (tmp_path / "config.json").write_text(json.dumps({request.param: helper}))
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    with closing(docker.from_env().api) as client:
        yield client


def test_a_missing_credential_helper_stops_no_build_pull_or_push(
    without_its_helper, own_images, tmp_path, dead_port
):
    api, remote = without_its_helper, f"127.0.0.1:{dead_port}/app:1"
    text = f"FROM scratch\nLABEL test={secrets.token_hex()}\nCOPY config.json /"
    image = images.build_dockerfile(api, text=text, context=tmp_path)
    own_images += [image.name, remote]
    # Each gets as far as the registry.
    with pytest.raises(images.ImageError, match="connection refused"):
        images.build_dockerfile(api, text=f"FROM {remote}", context=tmp_path)
    with pytest.raises(images.ImageError, match="connection refused"):
        images.pull(api, remote)
    with pytest.raises(images.ImageError, match="connection refused"):
        images.push(api, image.name, remote)
