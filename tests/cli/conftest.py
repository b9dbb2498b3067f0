import socket
from contextlib import ExitStack, closing

import pytest

from harness.testing.servers import ChatServer
from tests.cli.driving import Farhand


@pytest.fixture
def farhand(project, farhand_home):
    with closing(Farhand(project)) as command:
        yield command


@pytest.fixture
def model():
    """`model(*steps)` starts a Chat Completions server that plays them."""
    with ExitStack() as servers:
        yield lambda *steps: servers.enter_context(ChatServer(steps))


@pytest.fixture
def dead_port():
    """Held by this test, and listened on by nobody."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]
