import pytest

from tests.agent.watching import Events


@pytest.fixture
def events():
    return Events()
