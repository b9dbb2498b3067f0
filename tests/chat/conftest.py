import pytest

from tests.chat.screen import Screen
from tests.cli.conftest import farhand, model  # noqa: F401
from tests.cli.driving import through


@pytest.fixture
def chat(farhand):  # noqa: F811
    """`chat(server, *words)` gives the screen of a chat whose prompt is up."""

    def start(server, *words, **env):
        screen = Screen(farhand.at_terminal("chat", *words, *through(server), **env))
        screen.expect("^>")
        return screen

    return start
