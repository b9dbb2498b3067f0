"""The model and the user hear of what the patch lacks, and a check's verdict says what happened."""

import pytest

from harness import Agent, SandboxSpec
from harness.agent import live
from harness.batch.verdict import status_of
from harness.testing import ScriptedModel, bash
from harness.workspace import Workspace, WorkspaceError
from tests.agent.watching import newest, text_of
from tests.workspace.projects import commit

HOST = SandboxSpec(engine="host")
WRITE_IGNORED = bash("mkdir -p src/lib; echo 'X = 1' > src/lib/util.py")


@pytest.fixture
def project(project):
    return commit(project, {".gitignore": "lib/\n"})


def warnings(events):
    return [event.text for event in events.of("notice") if event.level == "warning"]


async def test_the_model_hears_of_an_ignored_file_before_the_run_ends_and_can_track_it(sessions, project):
    model = ScriptedModel([WRITE_IGNORED, "Done.", bash("git add -f src"), "Tracked."])
    outcome = await Agent(model, sandbox=HOST, workspace=project).run("Write.")
    assert "git ignores them: src/lib/util.py" in newest(model.requests[2])
    assert ([change.path for change in outcome.changes], outcome.left_behind) == (["src/lib/util.py"], [])


async def test_the_model_hears_of_it_once_and_the_result_names_it(sessions, project):
    model = ScriptedModel([WRITE_IGNORED, "Done.", "Done.", bash("touch other"), "Done."])
    first = Agent(model, sandbox=HOST, workspace=project, check="test -e src/lib/util.py")
    await first.run("Write.")
    outcome = await Agent(model, session=first.session, resume=True).run("More.")
    assert text_of(*model.requests[-1].messages).count("git ignores them") == 1
    assert outcome.left_behind == [("src/lib/util.py", "ignored")]
    assert (outcome.check.passed, "not in the patch: src/lib/util.py" in outcome.check.caveat) == (True, True)


async def test_no_turn_is_spent_past_the_budget_or_on_caches_and_empty_folders(sessions, project):
    for script, turns in [("mkdir lib; touch lib/a", 2), ("mkdir empty __pycache__", 9)]:
        model = ScriptedModel([bash(script), "Done."])
        outcome = await Agent(model, sandbox=HOST, workspace=project, max_turns=turns).run("Write.")
        assert (outcome.status, outcome.spent.turns, bool(outcome.left_behind)) == ("finished", 2, True)


async def test_files_that_cannot_be_saved_are_told_to_both_while_the_run_goes_on(sessions, project, events):
    steps = iter(
        [bash("for n in {0..9}; do truncate -s 900M big$n; done; touch a"), bash("rm big*"), "Done."]
    )

    async def script(request):
        if len(request.messages) == 3:
            await events.until("notice", lambda event: "not saved" in event.text)
        return next(steps)

    model = ScriptedModel(script)
    outcome = await Agent(model, sandbox=HOST, workspace=project, on_event=events).run("Write.")
    assert "over the limits of a workspace: big0, big1" in newest(model.requests[2])
    assert (outcome.status, outcome.left_behind, len(outcome.changes)) == ("finished", [], 1)


async def test_a_checkpoint_that_keeps_failing_is_told_to_both_once(sessions, project, events, monkeypatch):
    async def fail(*arguments, **options):
        raise WorkspaceError("It broke.")

    monkeypatch.setattr(Workspace, "checkpoint", fail)
    model = ScriptedModel([bash("touch a"), bash("touch b"), bash("touch c"), "Done."])
    outcome = await Agent(model, sandbox=HOST, workspace=project, on_event=events).run("Write.")
    assert sum("It broke." in text for text in warnings(events)) == 1
    assert text_of(*model.requests[-1].messages).count("It broke.") == 1
    assert (outcome.status, outcome.stale) == ("failed", True)


async def test_what_a_check_writes_is_named_and_never_applied(sessions, project):
    model = ScriptedModel([bash("touch a"), "Done.", bash("touch b"), "Done."])
    check = "touch report.xml; echo formatted > notes.txt; git add -A; git commit -qm Check"
    agent = Agent(model, sandbox=HOST, workspace=project, check=check)
    assert dict((await agent.run("Write.")).left_behind) == {"notes.txt": "late", "report.xml": "late"}
    outcome = await Agent(model, session=agent.session, resume=True).run("More.")
    assert (outcome.workspace.apply(), outcome.commits) == (["a", "b"], [])


async def test_a_checks_own_files_are_neither_stored_nor_left_in_the_sandbox(sessions, project, tmp_path):
    (hidden := tmp_path / "hidden").mkdir()
    (hidden / "test_hidden.py").write_text("answer\n")
    model = ScriptedModel([bash("touch a"), "Done.", bash("grep -r answer . || echo clean"), "Done."])
    files = {"lib": str(hidden), "notes.txt": str(hidden / "test_hidden.py")}
    agent = Agent(model, workspace=project, check="cat lib/* notes.txt", check_files=files)
    outcome = await agent.run("Write.")
    assert (outcome.check.output.split(), outcome.left_behind) == (["answer"] * 2, [])
    await Agent(model, session=agent.session, resume=True).run("Look.")
    assert newest(model.requests[-1]).startswith("clean")


async def test_what_a_check_wrote_before_a_crash_is_not_taken_for_work(sessions, project, monkeypatch):
    async def crash(*arguments, **options):
        raise WorkspaceError("The host died.")

    model = ScriptedModel([bash("touch a"), "Done.", bash("touch b"), "Done."])
    agent = Agent(model, sandbox=HOST, workspace=project, check="touch report.xml")
    with monkeypatch.context() as patch:
        patch.setattr(Workspace, "discard_late_changes", crash)
        await agent.run("Write.")
    outcome = await Agent(model, session=agent.session, resume=True, check=None).run("More.")
    assert [change.path for change in outcome.changes] == ["a", "b"]


async def test_what_a_job_writes_between_runs_is_saved_when_the_session_closes(
    sessions, project, events, monkeypatch
):
    monkeypatch.setattr(live, "_IDLE_SECONDS", 0)
    model = ScriptedModel([bash("touch a"), "Done."])
    async with Agent(model, sandbox=HOST, workspace=project, on_event=events) as agent:
        outcome = await agent.run("Write.")
        await (await agent.start()).run("touch result.csv")
    assert outcome.workspace.apply() == ["a", "result.csv"]
    assert any("after the run ended" in text for text in warnings(events))


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"check": "sleep 600", "check_timeout": 0.2, "sandbox": HOST}, "time limit of 0.2 seconds"),
        ({"check": "tail /dev/zero || exit 1", "sandbox": SandboxSpec(memory="128m")}, "memory limit"),
    ],
)
async def test_a_killed_check_is_an_error_and_not_a_score(sessions, project, options, fault):
    outcome = await Agent(ScriptedModel(["Done."]), workspace=project, **options).run("Write.")
    assert (fault in outcome.check.fault, status_of(outcome)) == (True, "error")


@pytest.mark.parametrize("turns", [None, 2])
async def test_after_a_restart_the_model_is_asked_again_or_there_is_no_score(sessions, project, turns):
    serve = "sleep 600 >/dev/null 2>&1 & echo $! > /tmp/pid"
    check = "grep -q sleep /proc/$(cat /tmp/pid)/cmdline"
    model = ScriptedModel([bash(serve), "Done.", bash(serve), "Done."])
    first = Agent(model, workspace=project)
    await first.run("Serve.")
    budget = {"max_time": 1e-9} if turns else {}
    outcome = await Agent(model, session=first.session, resume=True, check=check, **budget).run()
    if turns:
        assert (status_of(outcome), "restarted" in outcome.check.fault) == ("error", True)
    else:
        assert "restarted" in newest(model.requests[2])
        assert status_of(outcome) == "passed"
