import secrets

import pytest

from farhand.commands import demo
from farhand.options.groups import EngineOptions
from harness import HarnessError
from harness.agent.names import SESSION_LABEL
from harness.sandbox import list_sandboxes


async def test_the_demo_fixes_its_project_and_leaves_no_container(farhand):
    session = secrets.token_hex(6)
    shown = farhand("demo", "--session", session).out
    assert shown.startswith("The model in this demo is scripted.")
    assert shown.index("▸ Bash python3 -m unittest") < shown.index("✓ python3 compute.py")
    for expected in ("FAILED (failures=2)", "[picture: image/png", "+    return tuple(", "The check passed."):
        assert expected in shown
    assert await list_sandboxes(labels={SESSION_LABEL: session}) == []


async def test_the_demo_fails_when_a_result_is_not_what_its_script_needs(project, monkeypatch):
    monkeypatch.setattr(demo, "_PROJECT", project)
    with pytest.raises(HarnessError, match="still waiting for the failing tests"):
        await demo.demo(EngineOptions())
