"""A session tests a real web application against Postgres."""

import pytest

from tests import foreign_images
from tests.environments.web_app import PASSWORD, mend_and_check

pytestmark = pytest.mark.slow


@pytest.mark.timeout(600)
async def test_a_session_mends_flask_against_postgres_and_stores_no_password(project, sessions, farhand_home):
    await mend_and_check(project, foreign_images.web_stack())
    holders = [p for p in farhand_home.rglob("*") if p.is_file() and PASSWORD.encode() in p.read_bytes()]
    assert not holders
