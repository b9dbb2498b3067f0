import secrets

import pytest


@pytest.fixture
def name():
    """One that no other test uses in the shared sandboxes."""
    return f"test-{secrets.token_hex(4)}"
