"""The options for real projects, through the command."""

import docker
import pytest

from harness.testing import bash
from tests import foreign_images
from tests.cli.driving import through
from tests.egress.servers import web_server
from tests.workspace.projects import commit, write

pytestmark = pytest.mark.slow


@pytest.fixture
def site(tmp_path):
    with web_server(write(tmp_path / "site", {"package": "from the registry\n"})) as server:
        yield f"127.0.0.1:{server.server_port}"


def test_setup_installs_through_an_allowed_host_and_only_once(farhand, project, site, tmp_path):
    options = ("--allow-host", site, "--setup", f"curl -sf -o /opt/package http://{site}/package")
    box = farhand("sandbox", "up", *options).out.strip()
    api = docker.from_env().api
    farhand.cleanup.callback(api.remove_image, api.inspect_container(f"farhand-{box}")["Image"])
    farhand.cleanup.callback(api.remove_container, f"farhand-{box}", force=True)
    (tmp_path / "site/package").unlink()
    write(project, {"notes.txt": "two\n"})
    assert farhand("exec", *options, "cat", "/opt/package", "notes.txt").out == "from the registry\ntwo\n"


def test_a_mount_is_live_and_its_git_folder_is_not(farhand, project):
    commit(project, {})
    farhand("exec", "--mount", "sh", "-c", "echo two >>notes.txt && ! touch .git/x")
    assert (project / "notes.txt").read_text() == "one\ntwo\n"


@pytest.mark.parametrize("kind", ["debian", "busybox", "musl", "non_root"])
def test_a_session_over_an_images_own_folder_with_an_included_file(farhand, model, project, kind):
    commit(project, {".gitignore": "*.local\n"})
    write(project, {"a.local": "a\n", "b.local": "b\n"})
    server = model(bash("cat *.local >>notes.txt; echo mine >>passwd-"), "Done.")
    options = ("--image", getattr(foreign_images, kind)(), "--workdir", "/etc", "--include", "a.local")
    farhand("run", "Go", *options, "--check", "test -s group", *through(server))
    assert farhand("apply").out.split()[:3] == ["notes.txt", "passwd-", "Applied"]
    assert (project / "notes.txt").read_text() == "one\na\n"
