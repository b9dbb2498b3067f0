"""A score is for the files that the agent left, whenever its sandbox goes."""

import asyncio
import os
from contextlib import closing

import docker
import pytest

from harness import WorkspaceSpec
from harness.batch import Watcher, runner
from harness.batch.identity import BatchIdentity
from harness.batch.sandboxes import BATCH_LABEL
from harness.llm.errors import ContextOverflowError
from harness.session.events import Notice, RunFinished
from harness.testing.model import ScriptedModel, bash
from harness.testing.servers import ChatServer
from tests.batch.parts import containers, ending, farhand_batch, latest, run, task, write_lines

pytestmark = pytest.mark.slow

WORK = (bash("echo draft > a"), bash("echo final > a"))


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(runner, "_FIRST_PAUSE", 0)


class Losing(Watcher):
    """Removes the batch's container at the first event that `moment` picks, before anything else happens."""

    def __init__(self, results, moment=lambda event: isinstance(event, RunFinished)):
        self._results, self._moment = results, moment

    def event(self, task_id, event):
        if self._moment and self._moment(event):
            self._moment = None
            label = f"{BATCH_LABEL}={BatchIdentity.of(self._results.resolve(), is_new=False).key}"
            with closing(docker.from_env()) as client:
                [container] = client.containers.list(filters={"label": label})
                container.remove(force=True, v=True)


def overflowing(steps):
    left = iter(steps)
    return ScriptedModel(lambda _: next(left, ContextOverflowError("Too long.")))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        pytest.param(ScriptedModel(WORK), {"max_turns": 2, "check": "grep final a"}, id="out of turns"),
        pytest.param(ScriptedModel(WORK), {"max_turns": 2, "check": "grep draft a"}, id="would pass"),
        pytest.param(ScriptedModel(WORK), {"max_turns": 2}, id="only a patch"),
        pytest.param(
            ScriptedModel([*WORK, "Done."]), {"max_turns": 3, "check": "true"}, id="no turn to spare"
        ),
        pytest.param(overflowing(WORK), {"check": "true"}, id="overflow"),
    ],
)
async def test_lost_work_that_the_model_cannot_redo_is_never_scored(results, model, options):
    tasks = [task("a", "Write.", model, **options)]
    for watcher in (Losing(results), None):
        await run(results, tasks, watcher)
        result = latest(results)["a"]
        assert (result.status, result.score, result.patch) == ("error", None, "")
        assert f"remove the session {result.session} with force" in result.reason
    assert await containers(results) == []


async def test_a_task_whose_work_was_lost_starts_afresh_once_its_session_is_removed(results, sessions):
    tasks = [task("a", "Write.", ScriptedModel(WORK * 2), max_turns=2, check="grep final a")]
    await run(results, tasks, Losing(results))
    await sessions.remove(latest(results)["a"].session, force=True)
    await run(results, tasks)
    assert latest(results)["a"].status == "passed"


async def test_a_mounted_workspace_loses_nothing_with_its_sandbox(results, project):
    mounted = WorkspaceSpec(str(project), mode="mount")
    tasks = [task("a", "Write.", ScriptedModel(WORK), workspace=mounted, max_turns=2, check="grep final a")]
    await run(results, tasks, Losing(results))
    result = latest(results)["a"]
    assert (result.status, result.attempts, result.patch[-7:]) == ("passed", 2, "+final\n")


async def test_the_model_is_asked_again_if_the_sandbox_goes_during_the_check(results):
    model = ScriptedModel([bash("echo 1 > a; touch /tmp/built"), "Done.", bash("touch /tmp/built"), "Done."])
    checking = Losing(results, lambda event: isinstance(event, Notice) and event.text.startswith("Checking"))
    await run(results, [task("a", "Write.", model, check="grep 1 a && ls /tmp/built")], checking)
    result = latest(results)["a"]
    assert (result.status, result.attempts, result.check_output) == ("passed", 2, "1\n/tmp/built\n")
    assert "about to be checked" in repr(model.requests[2].messages[-1])


async def test_a_check_that_a_kill_cut_short_is_named_by_the_next(tmp_path, results, project):
    os.mkfifo(begun := project / "begun")
    check = "test -e leftover || { touch leftover; echo > begun; sleep 600; }"
    line = {"id": "a", "prompt": "Write.", "workspace": str(project), "mount": True, "check": check}
    tasks = write_lines(tmp_path / "tasks.jsonl", line)
    async with ChatServer([WORK[1], "Done."]) as server:
        async with farhand_batch(tasks, server):
            await asyncio.to_thread(begun.read_bytes)
        async with farhand_batch(tasks, server) as process:
            await ending(process)
    result = latest(results)["a"]
    assert (result.status, result.reason[:16]) == ("passed", "An earlier check")
