import asyncio
import subprocess
from dataclasses import replace

import pytest

from harness import SandboxSpec, UsageError, WorkspaceSpec
from harness.batch import Watcher, read_results, runner
from harness.llm.errors import ContextOverflowError, ModelAccessError, ModelError
from harness.sandbox import remove_sandbox
from harness.testing.model import ScriptedModel, bash, reply
from harness.workspace import Workspace
from harness.workspace.errors import WorkspaceError
from tests.batch.parts import containers, latest, obey, prompt_of, run, task

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(runner, "_FIRST_PAUSE", 0)


async def test_each_kind_of_ending_has_its_status_and_only_an_error_is_tried_again(results):
    model, broken = ScriptedModel(obey, cost=0.25), ScriptedModel(lambda _: ModelError("Overloaded."))
    tasks = [
        task("right", "echo 1 > a", model, check="grep 1 a", metadata={"level": [1]}),
        task("wrong", "echo 2 > a", model, check="grep 1 a"),
        task("slow", "true\ntrue\necho 1 > a", model, check="grep 1 a", max_turns=2),
        task("refused", "no", ScriptedModel([reply("No.", stop="refusal")])),
        task("broken", "true", broken, check="true"),
        task("no image", "true", model, image="farhand-workspace:000000000000"),
    ]
    assert await run(results, tasks, retries=1) == "complete"
    found = latest(results)
    assert {id: (result.status, result.score, result.attempts) for id, result in found.items()} == {
        "right": ("passed", 1, 1),
        "wrong": ("failed", 0, 1),
        "slow": ("out_of_budget", 0, 1),
        "refused": ("failed", None, 1),
        "broken": ("error", None, 2),
        "no image": ("error", None, 2),
    }
    right = found["right"]
    assert (right.cost, right.metadata, right.patch[-3:]) == (0.5, {"level": [1]}, "+1\n")
    assert (found["slow"].reason, found["broken"].reason) == ("The budget of 2 turns ran out.", "Overloaded.")
    assert await containers(results) == []

    asked = len(model.requests)
    tasks[4] = replace(tasks[4], model=ScriptedModel(obey))
    await run(results, tasks[:5])
    assert [(result.id, result.status) for result in read_results(results)][6:] == [("broken", "passed")]
    assert len(model.requests) == asked


@pytest.mark.parametrize("committed", [False, True])
async def test_no_agent_can_find_a_check_file_or_a_file_of_the_batch(tmp_path, results, committed):
    (tmp_path / "checks").mkdir()
    for name in ("checks/a.sh", "checks/b.sh", "tasks.jsonl"):
        (tmp_path / name).write_text("test -f code.py # SECRET\n")
    (tmp_path / "code.py").write_text("pass\n")
    git = "git -c user.name=a -c user.email=a@example.com"
    script = f"git init -q && git add {'.' if committed else 'code.py'} && {git} commit -qm first"
    subprocess.run(script, shell=True, cwd=tmp_path, check=True)
    model, look = ScriptedModel(obey), "(ls -A; git log -p | grep SECRET) > /tmp/seen; mv /tmp/seen ."
    tasks = [
        task(
            name,
            look,
            model,
            workspace=WorkspaceSpec(str(tmp_path), include=("*",)),
            check="sh deep/down/check.sh",
            check_files={"deep/down/check.sh": str(tmp_path / f"checks/{name}.sh")},
        )
        for name in "ab"
    ]
    await run(results, tasks, hide=[tmp_path / "tasks.jsonl"])
    for result in map(latest(results).get, "ab"):
        assert result.status == "passed"
        added = [line for line in result.patch.splitlines() if line.startswith("+")]
        assert added == ["+++ b/seen", *([] if committed else ["+.git"]), "+code.py"]


async def test_work_done_before_the_context_overflows_is_checked(results):
    def overflowing():
        steps = iter([bash("echo 1 > a")])
        return ScriptedModel(lambda _: next(steps, ContextOverflowError("Too long.")))

    await run(results, [task(digit, "Write.", overflowing(), check=f"grep {digit} a") for digit in "12"])
    assert {id: (r.status, r.score, r.check_exit_code) for id, r in latest(results).items()} == {
        "1": ("passed", 1, 0),
        "2": ("out_of_budget", 0, 1),
    }


async def test_a_bad_key_stops_the_batch_and_marks_no_task(results):
    model = ScriptedModel(lambda _: ModelAccessError("The key is wrong."))
    with pytest.raises(ModelAccessError):
        await run(results, [task(str(n), "true", model) for n in range(20)], parallel=2)
    assert len(model.requests) <= 2
    assert (latest(results), await containers(results)) == ({}, [])


async def test_the_cap_on_cost_holds_across_runs_and_so_does_a_tasks_own_budget(results):
    model = ScriptedModel(obey, cost=1)
    tasks = [task(name, "\n".join(["echo x >> log"] * 9), model, max_turns=4) for name in "ab"]
    for _ in range(2):
        assert await run(results, tasks, max_total_cost=3) == "out_of_budget"
        assert (len(model.requests), latest(results), await containers(results)) == (3, {}, [])
    assert await run(results, tasks, max_total_cost=100) == "complete"
    assert len(model.requests) == 8
    assert [(r.status, r.cost, r.patch.count("+x")) for r in read_results(results)] == [
        ("out_of_budget", 4, 4)
    ] * 2


async def test_a_changed_task_is_refused_until_it_is_asked_for_again(results):
    model = ScriptedModel(["One.", "Two.", "Three."])
    await run(results, [task("a", "first", model)])
    await run(results, [task("a", "first", model, metadata="new", base_url="http://127.0.0.1:1")])
    with pytest.raises(UsageError, match=r"changed since .*: a\."):
        await run(results, [task("a", "second", model)])
    await run(results, [task("a", "second", model)], rerun_changed=True)
    assert [result.text for result in read_results(results)] == ["One.", "Two."]
    results.unlink()
    await run(results, [task("a", "second", model)])
    assert list(map(prompt_of, model.requests)) == ["first", "second", "second"]


async def test_a_result_that_was_torn_is_made_again_without_the_model(results):
    model = ScriptedModel(obey)
    tasks = [task("a", "echo 1 > a", model, check="grep 1 a && touch by-the-check")]
    await run(results, tasks)
    [whole] = read_results(results)
    results.write_bytes(results.read_bytes()[:-40])
    await run(results, tasks)
    [again] = read_results(results)
    assert (again.status, again.patch, again.session) == ("passed", whole.patch, whole.session)
    assert len(model.requests) == 2


async def test_a_line_may_name_its_session_and_apply_its_changes(tmp_path, results):
    (project := tmp_path / "project").mkdir()
    tasks = [
        task(
            "a",
            "echo 1 > a",
            ScriptedModel(obey),
            workspace=WorkspaceSpec(str(project)),
            session="mine",
            apply=True,
        )
    ]
    await run(results, tasks)
    assert (latest(results)["a"].session, (project / "a").read_text()) == ("mine", "1\n")
    await run(other := tmp_path / "other.jsonl", tasks)
    assert "exists, and is not this task's" in latest(other)["a"].reason


async def test_a_result_that_cannot_be_reported_ends_the_batch(results):
    class Broken(Watcher):
        def ended(self, task_id, result):
            raise BrokenPipeError

    model = ScriptedModel(lambda _: "Done.")
    with pytest.raises(BrokenPipeError):
        await asyncio.wait_for(run(results, [task(n, "x", model) for n in "ab"], Broken(), parallel=1), 60)
    assert (list(latest(results)), await containers(results)) == (["a"], [])


async def test_work_that_a_sandbox_lost_is_asked_for_again_and_not_scored_as_wrong(results, monkeypatch):
    model, checkpoint = ScriptedModel([bash("echo $A_KEY > a"), "Done."] * 2), Workspace.checkpoint
    boxes = []

    async def failing_at_first(workspace, box, **options):
        boxes.append(box.id)
        if box.id == boxes[0]:
            await remove_sandbox(box.id)
            raise WorkspaceError("The sandbox has gone.")
        return await checkpoint(workspace, box, **options)

    monkeypatch.setattr(Workspace, "checkpoint", failing_at_first)
    with_secret = replace(
        task("a", "Write.", model, check="grep 42 a"), sandbox=SandboxSpec(env={"A_KEY": "42"})
    )
    await run(results, [with_secret])
    assert [(result.status, result.attempts) for result in read_results(results)] == [("passed", 2)]
    assert "redo any that are missing" in model.requests[2].messages[-1].parts[-1].text


async def test_an_overflow_is_not_scored_on_work_that_could_not_be_saved(results, monkeypatch):
    async def failing(workspace, box, **options):
        raise WorkspaceError("The disk is full.")

    monkeypatch.setattr(Workspace, "checkpoint", failing)
    steps = iter([bash("echo 1 > a")])
    model = ScriptedModel(lambda _: next(steps, ContextOverflowError("Too long.")))
    await run(results, [task("a", "Write.", model, check="grep 1 a")], retries=0)
    [result] = read_results(results)
    assert (result.status, result.score, result.reason) == ("error", None, "The disk is full.")
    assert await containers(results) == []
