import json

import pytest

from harness import WorkspaceSpec
from harness.batch import write_predictions
from harness.testing.model import ScriptedModel
from tests.batch.parts import latest, obey, run, task
from tests.workspace.projects import commit, git

pytestmark = pytest.mark.slow


async def test_a_patch_beside_a_latin_1_line_survives_as_utf8(results, tmp_path):
    project = commit(tmp_path / "project", {"a.py": b"# caf\xe9\nold\n"})
    edit = task("a", "echo new >>a.py", ScriptedModel(obey), workspace=WorkspaceSpec(project))
    await run(results, [edit])
    write_predictions(results, tmp_path / "predictions.jsonl")
    patch = json.loads((tmp_path / "predictions.jsonl").read_bytes())["model_patch"]
    assert patch == latest(results)["a"].patch
    git(project, "apply", stdin=patch.encode())
    assert (project / "a.py").read_bytes() == b"# caf\xe9\nold\nnew\n"


@pytest.mark.parametrize("check", [{}, {"check": "test -e src/lib/util.py"}])
async def test_a_result_names_a_file_that_git_keeps_out_of_the_patch(results, tmp_path, check):
    project = WorkspaceSpec(commit(tmp_path / "project", {".gitignore": "lib/\n"}))
    model = ScriptedModel(obey)
    await run(
        results, [task("a", "mkdir -p src/lib; touch src/lib/util.py", model, workspace=project, **check)]
    )
    result = latest(results)["a"]
    assert "src/lib/util.py" in repr(model.requests[-1].messages[-1])
    assert "not in the patch: src/lib/util.py" in result.reason
    assert result.left_behind == [{"path": "src/lib/util.py", "reason": "ignored", "stored": True}]


async def test_a_check_that_is_killed_gives_an_error_that_is_not_tried_again(results):
    await run(results, [task("a", "true", ScriptedModel(obey), check="sleep 600", check_timeout=0.2)])
    result = latest(results)["a"]
    assert (result.status, result.score, result.attempts) == ("error", None, 1)
    assert "time limit" in result.reason
