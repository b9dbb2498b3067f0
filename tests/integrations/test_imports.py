import importlib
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


@pytest.mark.parametrize(
    "package", ["harness", "harness.images", "harness.sandbox", "harness.sandbox.egress"]
)
def test_each_name_that_is_exported_lazily_can_be_had(package):
    module = importlib.import_module(package)
    assert [name for name in module.__all__ if not hasattr(module, name)] == []
