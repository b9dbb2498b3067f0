import secrets

import pytest

from tests import foreign_images


@pytest.fixture(scope="session")
def busybox():
    return foreign_images.busybox()


@pytest.fixture
def scratch():
    """A name in a shared sandbox that no other test uses."""
    return f"/tmp/{secrets.token_hex(6)}"
