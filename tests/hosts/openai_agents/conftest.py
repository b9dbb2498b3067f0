import pytest
from agents import set_tracing_disabled
from agents.sandbox import Manifest

from harness.integrations.openai_agents import FarhandSandboxClient

set_tracing_disabled(True)


@pytest.fixture
def client(own_labels, own_containers):
    return FarhandSandboxClient(labels=own_labels)


@pytest.fixture(scope="module")
async def session(anyio_backend):
    client = FarhandSandboxClient()
    session = await client.create(
        manifest=Manifest(root="/project", environment={"value": {"COLOUR": "red"}})
    )
    try:
        await session.start()
        yield session
    finally:
        await client.delete(session)
