"""Inspect's own checks of a sandbox provider. None is expected to fail."""

import pytest
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

from harness.integrations.inspect import FarhandConfig, InspectEnvironment

# The checks make accounts with Debian's `adduser`, which the default image does not have.
ADDUSER = """#!/bin/bash
name=${!#} id=$((2000 + $(wc -l < /etc/passwd)))
[ "$name" = --help ] || echo "$name:x:$id:$id::/:/bin/bash" >> /etc/passwd
"""


@pytest.fixture(scope="module")
async def sandbox_env():
    # Not root, whom no file permission would stop.
    config = FarhandConfig(user="nobody", workdir="/home/nobody")
    environments = await InspectEnvironment.sample_init("checks", config, {})
    await environments["default"].box.write_file("/usr/local/bin/adduser", ADDUSER, mode=0o755, user="root")
    yield environments["default"]
    await InspectEnvironment.sample_cleanup("checks", None, environments, False)


def test_all_fifty_checks_are_collected():
    assert len(set(self_check.__all__) & globals().keys()) == 50
