import pytest

from tests import foreign_images
from tests.compose.conftest import write
from tests.fork.conftest import fork
from tests.kubernetes.cluster import running_cluster

__all__ = ["fork", "write"]


@pytest.fixture(scope="session")
def cluster():
    with running_cluster() as running:
        yield running


@pytest.fixture(scope="session")
def namespace(cluster):
    """Shared, so that its network is tested once. A test that counts pods makes its own."""
    shared = cluster.namespace().allow_groups()
    yield shared
    shared.kubectl("delete", "namespace", shared.name, "--wait=false")


@pytest.fixture(scope="session")
def busybox(cluster):
    return cluster.push(foreign_images.busybox())
