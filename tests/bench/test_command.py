import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def test_bench_times_a_real_sandbox_and_docker_exec(tmp_path):
    words = [sys.executable, "-m", "farhand", "bench", "--rounds=1", "--json", "--route=tunnel"]
    done = subprocess.run(words, env={**os.environ, "FARHAND_HOME": str(tmp_path)}, capture_output=True)
    assert done.returncode == 0, done.stderr
    found = {line["name"]: line for line in map(json.loads, done.stdout.splitlines())}
    assert found["Command, back to back"]["count"] == 50
    assert found["Commands, 32 at a time"]["unit"] == "a second"
    assert {"docker exec, 10 ms pauses", "Start to first result", "File of 32 MiB: out"} <= found.keys()
    assert all(0 < line["p50"] <= line["p99"] for line in found.values())
    assert found["Ping"]["setting"]["route"] == "tunnel"
