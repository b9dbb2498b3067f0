import pytest

from harness.testing.managers import ManagerConformance
from sandbox_agent.server.boot import boot


class TestLocalManager(ManagerConformance):
    @pytest.fixture(scope="class")
    async def manager(self, tmp_path_factory):
        async with boot(workdir=str(tmp_path_factory.mktemp("work"))) as (manager, _):
            yield manager


class TestProxyToAChildProcess(ManagerConformance):
    @pytest.fixture(scope="class")
    async def manager(self, agent):
        async with await agent.connect() as proxy:
            yield proxy


class TestProxyToAContainer(ManagerConformance):
    @pytest.fixture
    def manager(self, routed_box):
        return routed_box.operations
