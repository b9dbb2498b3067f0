import json
from contextlib import closing

import pytest

from farhand.options.groups import RunOptions
from farhand.options.tasks_file import task_of
from harness import UsageError
from harness.batch import Batch, BatchBusyError, Result, read_lines, read_results, write_predictions
from harness.batch.results import ResultsFile
from tests.batch.parts import write_lines

BASE = RunOptions(model="openai-chat:test", base_url="http://127.0.0.1:1/v1", max_turns=5)


async def tasks_in(path):
    async with Batch(path.with_name("results.jsonl"), hide=[path]) as batch:
        read_lines(path, lambda fields: batch.add(task_of(fields, BASE, path.parent)))
        return batch.tasks


def result(id, status="passed", **fields):
    return Result(id=id, status=status, model="m", fingerprint="f", **fields)


async def test_every_bad_line_is_reported_by_its_number(tmp_path):
    bad = {
        '{"id": "a", "prompt": "again"}': "an earlier task is also 'a'",
        '{"id": "b", "prompt": "p",}': "not JSON",
        "[1]": "not a JSON object",
        '{"id": "c"}': "no prompt",
        '{"id": "d", "prompt": " "}': "prompt: it is empty",
        '{"id": "e", "prompt": "p", "imag": "x"}': "Did you mean image?",
        '{"id": "e", "prompt": "p", "difficulty": 1}': "goes in metadata",
        '{"id": "f", "prompt": "p", "prompt": "q"}': "prompt is set twice",
        '{"id": "g", "prompt": "p", "max_turns": 0}': "max_turns: it should be greater than 0",
        '{"id": "h", "prompt": "p", "workspace": "gone"}': "gone is not a folder",
        '{"id": "i", "prompt": "p", "check": "c", "check_files": ["gone"]}': "no file or folder",
        '{"id": "j", "prompt": "p", "tools": "Bsh"}': "no tool 'Bsh'",
        '{"id": "k", "prompt": "p", "model": "nobody:x"}': "The wires are",
        '{"id": "l", "prompt": "p", "max_cost": 1}': "price of openai-chat:test is not known",
        '{"id": "m", "prompt": "p", "image": "a b"}': "not the name of an image",
        '{"id": "n", "prompt": "p", "engine": "dokker"}': "no engine named",
        '{"id": "o", "prompt": "p", "workspace": ".", "mount": true}': "the agent could read",
        '{"id": "p", "prompt": "p", "metadata": NaN}': "NaN is not a number",
        '{"id": "q\\n", "prompt": "p"}': "printable",
        "[" * 100_000: "nested too deeply",
    }
    (path := tmp_path / "tasks.jsonl").write_text("\n".join(['{"id": "a", "prompt": "p"}', "", *bad]))
    with pytest.raises(UsageError) as raised:
        await tasks_in(path)
    reported = str(raised.value).splitlines()[1:]
    for number, (line, wanted) in enumerate(zip(reported, bad.values(), strict=True), 3):
        assert line.startswith(f"  line {number}: ")
        assert wanted in line


async def test_lines_with_one_fault_share_one_message(tmp_path):
    path = write_lines(tmp_path / "tasks.jsonl", {}, {}, {}, {"id": 1, "prompt": "p"}, {})
    with pytest.raises(UsageError, match=r"\n  lines 1-3, 5: it has no id\.$"):
        await tasks_in(path)


async def test_a_file_from_windows_or_a_dataframe_reads_like_a_clean_one(tmp_path):
    text = '\ufeff{"id": 7, "prompt": "é\u2028x", "image": null, "max-turns": 3.0}\r\n\r\n  \r\n'
    (path := tmp_path / "tasks.jsonl").write_text(text, newline="")
    [task] = (await tasks_in(path)).values()
    assert (task.id, task.prompt, task.sandbox.image, task.options["max_turns"]) == ("7", "é\u2028x", None, 3)
    path.write_text(text[1:], encoding="utf-16")
    with pytest.raises(UsageError, match="is UTF-16"):
        await tasks_in(path)
    path.write_text(json.dumps([{"id": "a", "prompt": "p"}], indent=2))
    with pytest.raises(UsageError, match="is a JSON list"):
        await tasks_in(path)


async def test_paths_count_from_the_files_folder_and_flags_fill_the_gaps(tmp_path):
    (tmp_path / "repo").mkdir()
    (tmp_path / "t.py").touch()
    copied = {"id": "a", "prompt": "p", "workspace": "repo", "check": "c", "check_files": ["t.py"]}
    inside = {"id": "b", "prompt": "p", "image": "x:1", "workdir": "/testbed", "no_copy": True}
    a, b = (await tasks_in(write_lines(tmp_path / "tasks.jsonl", copied, inside))).values()
    assert (a.workspace.source, a.check_files) == (str(tmp_path / "repo"), {"t.py": str(tmp_path / "t.py")})
    assert (b.workspace.source, b.workspace.workdir, b.options["max_turns"]) == (None, "/testbed", 5)


async def test_a_file_cut_at_any_byte_keeps_its_whole_lines_and_takes_more(results):
    with closing(ResultsFile(results)) as file:
        await file.append(result("a"))
        first = results.stat().st_size
        await file.append(result("b", patch="\udcff é"))
    whole = results.read_bytes()
    assert list(read_results(results))[1].patch == "\udcff é"
    for cut in (0, 1, first - 2, first - 1, first, *range(first + 1, len(whole), 37), len(whole) - 1):
        results.write_bytes(whole[:cut])
        with closing(ResultsFile(results)) as file:
            await file.append(result("c"))
        kept = "a" * (cut >= first - 1) + "b" * (cut >= len(whole) - 1)
        assert [json.loads(line)["id"] for line in results.read_text().splitlines()] == [*kept, "c"]


@pytest.mark.parametrize("content", ["notes", '{"id": "a", "prompt": "p"}', "{\n{}\n"])
def test_a_file_that_holds_something_else_is_refused_and_left_alone(results, content):
    results.write_text(content)
    with pytest.raises(UsageError, match="Line 1 of"):
        ResultsFile(results)
    assert results.read_text() == content


def test_two_batches_cannot_share_a_file(results):
    with closing(ResultsFile(results)), pytest.raises(BatchBusyError):
        ResultsFile(results)
    ResultsFile(results).close()


async def test_predictions_hold_each_tasks_last_patch_and_no_errors(results, tmp_path):
    with closing(ResultsFile(results)) as file:
        for each in (result("a", "error"), result("b", "error"), result("a", "failed", patch="diff")):
            await file.append(each)
    wanted = {"instance_id": "a", "model_name_or_path": "m", "model_patch": "diff"}
    for name, content in (("p.jsonl", wanted), ("p.json", [wanted])):
        assert write_predictions(results, tmp_path / name) == 1
        assert json.loads((tmp_path / name).read_text()) == content
