import os
from contextlib import closing

import pytest
from e2b import Sandbox

from tests import foreign_images
from tests.hosts.e2b.servers import Server, listener

# Whatever a test forgets, the SDK never falls back on its cloud, or on a proxy.
for name in [name for name in os.environ if name.startswith("E2B_") or name.lower().endswith("_proxy")]:
    del os.environ[name]
os.environ["E2B_DOMAIN"] = "localhost:1"
os.environ["E2B_API_URL"] = os.environ["E2B_SANDBOX_URL"] = "http://127.0.0.1:1"


@pytest.fixture(scope="session")
def small_image():
    """On some storage drivers, a snapshot takes time for each file of the image."""
    return foreign_images.debian()


@pytest.fixture(scope="session")
def mirror():
    """A listener at a private address that the operator allows."""
    with listener() as server:
        yield server


@pytest.fixture(scope="session")
def server(tmp_path_factory, mirror, small_image):
    options = ["--allow-private", f"127.0.0.1:{mirror.server_port}", "--max-memory", "1g"]
    options += ["--allow-image", small_image]
    with closing(Server(tmp_path_factory.mktemp("serve"), *options)) as server:
        os.environ.update(server.env)
        yield server


@pytest.fixture(scope="session")
def sandbox(server):
    """Shared by the tests that do not end it."""
    return Sandbox.create(timeout=3600, envs={"FROM_CREATE": "yes"}, metadata={"a b": "c&d"})
