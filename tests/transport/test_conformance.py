import pytest

from harness.testing.managers import OperationManagerSuite
from sandbox_agent.boot import boot
from tests.transport.agents import Agent


class TestLocalManager(OperationManagerSuite):
    @pytest.fixture(scope="class")
    async def manager(self, tmp_path_factory):
        async with boot(workdir=str(tmp_path_factory.mktemp("work"))) as (manager, _):
            yield manager


class TestProxyToAChildProcess(OperationManagerSuite):
    @pytest.fixture(scope="class")
    async def manager(self):
        with Agent() as agent:
            async with await agent.connect() as proxy:
                yield proxy
