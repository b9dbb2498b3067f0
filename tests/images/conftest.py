from contextlib import closing

import docker
import pytest


@pytest.fixture(scope="session")
def api():
    with closing(docker.from_env().api) as client:
        yield client


@pytest.fixture
def own_images(api):
    """Names added to this list are removed after the test."""
    names = []
    yield names
    for name in reversed(dict.fromkeys(names)):
        if api.images(name):
            api.remove_image(name)
