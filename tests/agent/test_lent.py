from harness import Agent, Sandbox
from harness.agent.checkpoints import Checkpoints
from harness.testing import ScriptedModel, bash


async def test_with_no_workspace_nothing_is_copied_in_or_out(box, tmp_path, monkeypatch, farhand_home):
    skill = tmp_path / ".agents/skills/private/SKILL.md"
    skill.parent.mkdir(parents=True)
    skill.write_text("---\nname: private\ndescription: Of this user alone.\n---\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    model = ScriptedModel([bash("true"), "Done."])
    outcome = await Agent(model, sandbox=box, workspace=False).run("Go")
    assert (outcome.status, outcome.checkpoint, outcome.patch) == ("finished", None, "")
    assert "private" not in model.requests[0].system
    assert not list(farhand_home.rglob("checkpoints"))


async def test_calls_run_as_the_user_that_the_model_is_told_of(box):
    model = ScriptedModel([bash("id -un"), "Done."])
    await Agent(model, sandbox=box, workspace=False, run_as="nobody").run("Go")
    assert "as user nobody." in model.requests[0].system
    assert model.requests[1].messages[-1].parts[0].content[0].text.startswith("nobody")


async def test_a_lent_sandbox_that_dies_just_before_the_check_fails_the_run(monkeypatch):
    finish = Checkpoints.finish

    async def then_end_the_sandbox(self):
        await finish(self)
        await box.destroy()

    monkeypatch.setattr(Checkpoints, "finish", then_end_the_sandbox)
    async with Sandbox.open(engine="host") as box:
        outcome = await Agent(ScriptedModel(["Done."]), sandbox=box, workspace=False, check="true").run("Go")
    assert (outcome.status, outcome.text, outcome.check) == ("failed", "Done.", None)
    assert outcome.reason.startswith("The check could not run. The sandbox that this agent was given")
