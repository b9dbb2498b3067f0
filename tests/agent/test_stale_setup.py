"""A check never passes in silence on a copy that setup installed from other files."""

import pytest

from harness import Agent, SandboxSpec
from harness.sandbox import remove_snapshot
from harness.testing import ScriptedModel, bash
from harness.workspace import setup

pytestmark = pytest.mark.slow

OPTIONS = {"setup": "make install", "check": "grep one /tmp/installed"}


@pytest.fixture
async def installable(project, monkeypatch):
    """A project to install. Ask for it before `sessions`, whose sandboxes must go before its images."""
    (project / "Makefile").write_text("install:\n\tcp notes.txt /tmp/installed\n")
    images, build = set(), setup._find_or_build

    async def remember(*arguments):
        images.add(image := await build(*arguments))
        return image

    monkeypatch.setattr(setup, "_find_or_build", remember)
    yield project
    for image in images:
        await remove_snapshot(image)


async def test_a_source_that_the_user_breaks_is_installed_again(installable, sessions):
    for content, passes in (("one\n", True), ("broken\n", False)):
        (installable / "notes.txt").write_text(content)
        outcome = await Agent(ScriptedModel(["Done."]), workspace=installable, **OPTIONS).run("Go.")
        assert (outcome.check.passed, outcome.check.caveat) == (passes, "")


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "in-the-session"])
async def test_a_source_that_the_agent_breaks_is_named_beside_the_verdict(installable, sessions, cached):
    model = ScriptedModel([bash("echo broken >notes.txt; touch unrelated.md"), "Done."])
    sandbox = SandboxSpec(read_only=not cached)
    outcome = await Agent(model, workspace=installable, sandbox=sandbox, **OPTIONS).run("Go.")
    assert "notes.txt" in outcome.check.caveat
    assert "unrelated.md" not in outcome.check.caveat
