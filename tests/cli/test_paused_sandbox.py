"""A run whose container is paused ends and says so, and a resume goes on in the same container."""

import time

import pytest

from harness.testing import bash
from tests.cli.driving import PATIENCE, through
from tests.sandbox.engine import docker

pytestmark = pytest.mark.slow

HELD = "echo work >unsaved; echo outside >/outside; until [ -e /go ]; do sleep 0.05; done; echo 'was ''held'"


@pytest.mark.parametrize("limit", [(), ("--max-time", "15s")], ids=["no limit", "max-time"])
def test_a_paused_run_ends_and_resumes_with_all_its_files(farhand, model, limit):
    server = model(bash(HELD, wait=600), bash("cat unsaved /outside"), "Done.")
    running = farhand.start("run", "Go.", "--session=paused", *limit, *through(server))
    while not (found := farhand.containers()) or not docker("exec", found[0], "cat", "/outside", check=False):
        assert running.poll() is None
        time.sleep(0.1)
    docker("pause", found[0])
    said = " ".join(running.communicate(timeout=PATIENCE)[1].decode().split())
    assert running.returncode != 0
    assert "It is paused" in said

    docker("cp", "notes.txt", f"{found[0]}:/go", cwd=farhand.folder)
    farhand("resume", "paused", "--max-time", "10m")
    assert farhand.containers() == found
    assert "work\\noutside" in repr(server.requests[-1])
    assert "+work" in farhand("diff", "paused").out
    if not limit:
        assert "was held" in repr(server.requests[1])
