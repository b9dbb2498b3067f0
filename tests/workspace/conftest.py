import secrets

import pytest

from harness.workspace import Workspace, WorkspaceSpec, survey
from tests.workspace.projects import Session


@pytest.fixture(autouse=True)
def user_home(tmp_path, monkeypatch):
    """The developer's own git settings play no part."""
    home = tmp_path / "user"
    home.mkdir()
    (home / ".gitconfig").touch()
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(home / ".gitconfig"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(home))
    return home


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


@pytest.fixture
def create(tmp_path):
    def make(source, **options):
        name = secrets.token_hex(6)
        spec = WorkspaceSpec(source, **{"workdir": f"/work/{name}", **options})
        return Workspace.create(tmp_path / name, survey(spec))

    return make


@pytest.fixture
def start(box, create):
    """Copies a project into a folder of its own in the shared sandbox."""

    async def begin(source, **options):
        workspace = create(source, **options)
        await workspace.copy_in(box)
        return Session(box, workspace)

    return begin
