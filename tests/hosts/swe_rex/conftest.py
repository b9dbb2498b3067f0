import asyncio

import pytest

from harness.integrations.swe_rex import FarhandDeployment


@pytest.fixture(scope="session")
def deployment():
    made = FarhandDeployment()
    asyncio.run(made.start())
    yield made
    asyncio.run(made.stop())
