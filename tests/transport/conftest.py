import pytest

from tests.transport.agents import Agent, Cable


@pytest.fixture(scope="module")
async def agent(anyio_backend):
    """Async so that a module's tests share one event loop, which gRPC's late reports can count on."""
    with Agent() as agent:
        yield agent


@pytest.fixture
async def cable(agent):
    async with Cable(agent.socket) as cable:
        yield cable


@pytest.fixture
async def proxy(agent, cable):
    async with await agent.connect(cable.socket) as proxy:
        yield proxy
