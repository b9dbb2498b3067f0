"""The command suite in Docker, on both routes."""

import pytest

from harness.sandbox import Sandbox
from tests.commands.suite import AccidentCases, CommandCases, LimitCases
from tests.sandboxes import ROUTES


@pytest.fixture(scope="module", params=ROUTES)
async def cramped(request, anyio_backend):
    async with Sandbox.open(route=request.param, memory="128m", processes=128) as box:
        yield box


class TestCommands(CommandCases):
    @pytest.fixture
    def sandbox(self, routed_box):
        return routed_box


class TestAccidents(AccidentCases):
    @pytest.fixture
    def victim(self, cramped):
        return cramped


class TestLimits(LimitCases):
    pass
