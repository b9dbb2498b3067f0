import pytest


@pytest.fixture(autouse=True)
def no_session_left(anyio_backend, sessions):
    """Every batch makes some."""


@pytest.fixture
def results(tmp_path):
    return tmp_path / "tasks.results.jsonl"
