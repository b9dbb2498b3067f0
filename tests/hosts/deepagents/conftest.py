import pytest

from harness import SyncSandbox
from harness.integrations.deepagents import FarhandSandbox


@pytest.fixture(scope="session")
def backend():
    # Not root, whom no file permission would stop.
    with SyncSandbox.open(user="nobody") as box:
        yield FarhandSandbox(box)
