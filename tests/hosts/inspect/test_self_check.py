"""Inspect's own checks of a sandbox provider. None is expected to fail."""

import pytest
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from harness.integrations.inspect import FarhandEnvironment
from tests import foreign_images


@pytest.fixture(scope="module")
async def sandbox_env():
    # The checks need `adduser`, and three need a user whom file permissions stop.
    environments = await FarhandEnvironment.sample_init("checks", foreign_images.non_root(), {})
    yield environments["default"]
    await FarhandEnvironment.sample_cleanup("checks", None, environments, False)


def test_all_fifty_checks_are_collected():
    assert len(set(self_check.__all__) & globals().keys()) == 50
