"""The suites that every engine must pass, on real pods."""

import pytest

from harness.testing.managers import ManagerConformance
from tests.commands.suite import AccidentCases, CommandCases, LimitCases

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
async def sandbox(namespace, anyio_backend):
    async with namespace.open() as box:
        yield box


@pytest.fixture(scope="module")
async def cramped(namespace, anyio_backend):
    """Its limit on processes is the node's."""
    async with namespace.open(memory="128m") as box:
        yield box


class TestManager(ManagerConformance):
    @pytest.fixture
    def manager(self, sandbox):
        return sandbox.operations


class TestCommands(CommandCases):
    pass


class TestAccidents(AccidentCases):
    @pytest.fixture
    def victim(self, cramped):
        return cramped


class TestLimits(LimitCases):
    pass
