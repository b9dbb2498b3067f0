import pytest


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project/.agents/skills").mkdir(parents=True)
    return tmp_path / "project"


@pytest.fixture
def home(tmp_path):
    (tmp_path / "home/.agents/skills").mkdir(parents=True)
    return tmp_path / "home"
