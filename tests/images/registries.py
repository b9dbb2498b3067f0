"""A real registry on loopback, which engines accept without TLS."""

import json
import socket
import subprocess
from contextlib import contextmanager

from tests import foreign_images


@contextmanager
def registry(folder):
    """Yields its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = {
        "version": 0.1,
        "log": {"accesslog": {"disabled": True}},
        "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
        "http": {"addr": address},
    }
    (folder / "config.yml").write_text(json.dumps(settings))
    program = foreign_images.debian_file(["docker-registry"], "bin/docker-registry")
    log = folder / "log"
    with (
        log.open("w") as output,
        subprocess.Popen([program, "serve", folder / "config.yml"], stderr=output) as server,
    ):
        try:
            _wait_until_listening(server, address, log)
            yield address
        finally:
            server.kill()


def _wait_until_listening(server, address, log):
    host, port = address.split(":")
    while True:
        with socket.socket() as client:
            if client.connect_ex((host, int(port))) == 0:
                return
        try:
            server.wait(0.05)
        except subprocess.TimeoutExpired:
            continue
        raise AssertionError(f"The registry ended:\n{log.read_text()}")
