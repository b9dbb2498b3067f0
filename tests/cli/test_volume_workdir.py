"""An image whose workdir is a `VOLUME`, through a setup command and a fork."""

import pytest

from harness.testing import bash
from tests.cli.driving import through
from tests.sandbox import volumes
from tests.sandbox.engine import docker

pytestmark = pytest.mark.slow


def test_a_setup_and_a_fork_keep_the_files_of_a_volume(farhand, model):
    server = model(
        bash("cat installed/package /empty/tool; echo by-the-agent >/empty/made"),
        "Done.",
        bash("cat installed/package /empty/made notes.txt"),
        "Done.",
    )
    setup = "mkdir installed; echo by-setup >installed/package; echo also-by-setup >/empty/tool"
    (farhand.folder / ".gitignore").write_text("installed/\n")
    options = ["--image", volumes.image(), "--setup", setup, *through(server)]
    farhand("run", "Go.", "--session=parent", *options)
    images = {docker("inspect", "--format={{.Config.Image}}", each) for each in farhand.containers()}
    try:
        assert "by-setup\\nalso-by-setup" in repr(server.requests[1].messages[-1])
        farhand("fork", "parent", "--session=child")
        farhand("resume", "child", "Again.")
        assert "by-setup\\nby-the-agent\\none" in repr(server.requests[3].messages[-1])
    finally:
        farhand("rm", "--force", "child", "parent")
        docker("rmi", *images, check=False)
