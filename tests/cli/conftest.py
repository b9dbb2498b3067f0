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
