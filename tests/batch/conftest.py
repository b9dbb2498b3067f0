import pytest

from harness import Sessions


@pytest.fixture(autouse=True)
async def sessions(anyio_backend, farhand_home):
    """The default store. Its sessions, and so their sandboxes, are removed afterwards."""
    async with Sessions() as sessions:
        yield sessions
        for info in await sessions.store.sessions():
            await sessions.remove(info.id, force=True)


@pytest.fixture
def results(tmp_path):
    return tmp_path / "tasks.results.jsonl"
