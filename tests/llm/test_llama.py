"""The command line, a real sandbox, and a real model on llama.cpp.

The model is too small to judge, so the checks are on the shape of what happens.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.llm.llama.server import WINDOW, llama_server

FARHAND = Path(sys.executable).with_name("farhand")

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama") / "log") as url:
        yield url


def farhand(*arguments, cwd):
    done = subprocess.run([FARHAND, *arguments], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr + done.stdout
    return done.stdout


def events(output, type):
    return [event for event in map(json.loads, output.splitlines()) if event["type"] == type]


def test_a_session_runs_a_command_hits_the_cache_and_outlives_an_overflow(url, wire, tmp_path):
    # Each wire asks for something else, or it would find another's requests in the cache.
    number = len(wire)
    model = "--model", f"{wire}:smol", "--base-url", url, "--max-turns", "6"
    try:
        output = farhand(
            "run", f"Run the command: expr {number} + 100", "--session", wire, *model, "--json", cwd=tmp_path
        )
        assert str(number + 100) in events(output, "call_finished")[0]["content"][0]["text"]
        first, second, *_ = (event["usage"] for event in events(output, "model_replied"))
        assert first["cache_read_tokens"] < first["input_tokens"] <= second["cache_read_tokens"]

        # Nobody has told Farhand the window, so it is the server that refuses.
        output = farhand("resume", wire, "Run the command: seq 900", "--json", cwd=tmp_path)
        assert events(output, "context_changed")[0]["cause"] == "overflow"
        assert events(output, "model_replied")[-1]["usage"]["input_tokens"] < WINDOW
        assert events(output, "run_finished")[-1]["status"] == "finished"
    finally:
        subprocess.run([FARHAND, "rm", wire, "--force"], capture_output=True)
