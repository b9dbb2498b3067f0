"""Remembers for an hour which clusters passed the network test. Failures are not remembered."""

import time
from contextlib import suppress
from pathlib import Path

from harness.home import cache_folder

TRUST_SECONDS = 3600

_passed_at: dict[str, float] = {}
"""For a host that cannot write its cache folder, as in many pods."""


def has_passed(name: str) -> bool:
    """Whether the test with this key passed lately, in any process."""
    passed_at = _passed_at.get(name, 0.0)
    with suppress(OSError):
        passed_at = max(passed_at, _file(name).stat().st_mtime)
    return abs(time.time() - passed_at) < TRUST_SECONDS


def record_pass(name: str) -> None:
    """Note that the test with this key has just passed."""
    _passed_at[name] = time.time()
    with suppress(OSError):
        _file(name).parent.mkdir(exist_ok=True)
        _file(name).touch()


def _file(name: str) -> Path:
    return cache_folder() / "networks" / name
