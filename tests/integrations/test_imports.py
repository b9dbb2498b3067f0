import subprocess
import sys

import pytest

MODEL_SDKS = {"anthropic", "openai", "genai_prices"}
COMMAND_LINE = {"farhand", "typer", "click", "rich", "prompt_toolkit"}


def loaded_by(statement):
    code = f"import sys; {statement}; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


@pytest.mark.parametrize("name", ["Sandbox", "SyncSandbox"])
def test_an_embedder_loads_no_model_sdk_command_line_library_or_host(name):
    loaded = loaded_by(f"from harness import {name}")
    assert "harness.sandbox.sandbox" in loaded
    assert not loaded & {*MODEL_SDKS, *COMMAND_LINE, "harness.integrations"}
