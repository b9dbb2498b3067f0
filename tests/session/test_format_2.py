"""Every release opens what format 2 stored. See format-2/README.md before changing this."""

import pytest

from harness import Agent, Sessions
from harness.testing import ScriptedModel, bash
from tests.agent.watching import assert_each_extends_the_last, newest
from tests.session.samples import request_of, unpack, within
from tests.workspace.projects import git


@pytest.fixture
def expected(tmp_path, monkeypatch):
    return unpack("format-2", tmp_path, monkeypatch)


async def test_its_session_reads_and_delivers_as_it_did(expected, tmp_path):
    async with Sessions() as sessions:
        events = [event.model_dump(mode="json") for event in await sessions.events("work")]
        state, workspace = await sessions.state("work"), await sessions.workspace("work")
    assert within(expected["events"], events)
    assert state.spent.cost == expected["cost"]
    assert workspace.diff(since=workspace.baseline).decode() == expected["patch"]
    assert [ref.name for ref in workspace.commits()] == ["fix", "stash@{0}"]

    project = tmp_path / "project"
    git(project, "config", "user.name", "Test")
    git(project, "config", "user.email", "test@example.invalid")
    workspace.apply_branch("delivered", into=project)
    workspace.apply(into=project, with_ignored=["*"])
    assert git(project, "show", "delivered:fix.txt") == "fixed\n"
    read = [(project / name).read_text() for name in ("untracked", "run.log", "report.xml")]
    assert (read, (project / "own").stat().st_mode & 0o777) == (["mine\n", "log\n", "report\n"], 0o600)


async def test_its_session_resumes_with_its_commits_files_and_variables(expected):
    look = "git stash pop >out; cat untracked run.log; git log -1 --format=%s fix; ls -d empty; echo $COLOUR"
    model = ScriptedModel([bash(look), "Done."])
    assert (await Agent(model, session="work", resume=True).run("Look.")).status == "finished"
    assert_each_extends_the_last([request_of(expected), *model.requests])
    assert newest(model.requests[1]).startswith("mine\nlog\nFix\nempty\nblue\n")
