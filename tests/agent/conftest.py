import pytest

from harness import Sessions
from tests.agent.watching import Events


@pytest.fixture
def events():
    return Events()


@pytest.fixture
async def sessions():
    """The default store. Its sessions, and so their sandboxes, are removed afterwards."""
    async with Sessions() as sessions:
        yield sessions
        for info in await sessions.store.sessions():
            await sessions.remove(info.id, force=True)


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "notes.txt").write_text("one\n")
    return folder
