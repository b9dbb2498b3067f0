"""Importing the library changes nothing in the host's process that a child would inherit."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

PROGRAM = """
import asyncio, subprocess

def inherited():
    script = "env; umask; pwd; cat /proc/self/limits; grep ^Sig[IB] /proc/self/status; ls /proc/$$/fd"
    return subprocess.run(["sh", "-c", script], capture_output=True, close_fds=False, check=True).stdout

before = inherited()

import harness
from sandbox_agent.shared.grpc_library import close_channel, open_channel

for name in harness.__all__:
    getattr(harness, name)
assert inherited() == before, set(inherited().splitlines()) ^ set(before.splitlines())

async def connect():
    channel = open_channel("missing.sock")
    assert inherited() == before, set(inherited().splitlines()) ^ set(before.splitlines())
    await close_channel(channel)

asyncio.run(connect())
"""


def test_a_child_inherits_the_same_before_and_after_the_import_and_the_first_channel(tmp_path):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GRPC_")}
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=variables, cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_the_version_is_the_installed_one_and_is_looked_up_only_when_asked_for():
    program = "import sys, harness; print('importlib.metadata' in sys.modules, harness.__version__)"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == f"False {importlib.metadata.version('farhand')}\n"


@pytest.mark.parametrize("stub", sorted(ROOT.glob("harness/**/__init__.pyi")), ids=lambda s: s.parent.name)
def test_every_lazy_export_exists(stub):
    package = importlib.import_module(".".join(stub.parent.relative_to(ROOT).parts))
    assert dir(package)
    assert [name for name in dir(package) if not hasattr(package, name)] == []
