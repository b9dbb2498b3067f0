import os

import pytest

from tests.hosts.harbor.tasks import Tasks


@pytest.fixture
def tasks(tmp_path, engine, own_labels, own_containers, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_")):
            monkeypatch.delenv(name)
    return Tasks(tmp_path, engine, own_labels)
