import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.sandbox import SandboxOptions, SandboxSpec

DOCS = Path(__file__).parents[2] / "docs"
EXAMPLES = re.findall(r"```python\n(.*?)```", (DOCS / "embedding.md").read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_example_runs_cleanly_as_it_stands(example):
    done = subprocess.run([sys.executable, "-Wdefault", "-c", example], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_every_field_of_a_spec_is_a_typed_and_documented_option():
    table = (DOCS / "sandboxes.md").read_text().partition("## Images")[0]
    documented = set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE))
    fields = set(SandboxSpec.model_fields) - {"image"} | {"devcontainer"}  # It is short for a `compose`.
    assert documented == set(SandboxOptions.__annotations__) == fields
