import signal
import socket

import pytest
from hypothesis import settings

from harness import Sessions

pytest_plugins = ["tests.sandboxes"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and the tests' programs would inherit that.
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in (signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def farhand_home(tmp_path_factory, monkeypatch):
    """Keeps each test out of the user's own sessions and settings."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("FARHAND_HOME", str(home))
    return home


@pytest.fixture
async def sessions(farhand_home):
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


@pytest.fixture
def dead_port():
    """Held by this test, and listened on by nobody."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """One worker takes a whole file, whose tests share fixtures, and all the tests that share the cluster."""
    if config.pluginmanager.hasplugin("xdist"):
        for item in items:
            folder = item.path.parent.name
            group = folder if folder == "kubernetes" else f"{folder}.{item.path.stem}"
            item.add_marker(pytest.mark.xdist_group(group))
