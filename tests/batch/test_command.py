import asyncio
import json
import os
import pty
import signal

import pytest

from harness import Sandbox
from harness.sandbox import remove_snapshot
from harness.testing.servers import ChatServer
from tests.batch.parts import containers, ending, farhand_batch, latest, obey, write_lines


@pytest.mark.slow
async def test_a_repository_inside_an_image_gives_a_patch_a_score_and_a_prediction(tmp_path, results):
    async with Sandbox.open() as box:
        await box.run("mkdir /testbed && cd /testbed && echo bug > code && git init -q && git add code")
        image = await box.snapshot()
    (tmp_path / "hidden.sh").write_text("grep fixed code")
    line = {"id": "org__repo-1", "prompt": "echo fixed > code", "image": image, "workdir": "/testbed"}
    check = {"check": "sh /tmp/h/check.sh", "check_files": {"/tmp/h/check.sh": "hidden.sh"}}
    tasks = write_lines(tmp_path / "tasks.jsonl", {**line, **check, "no_copy": True})
    try:
        flags = ("--json", "--predictions", "p.jsonl")
        async with ChatServer(obey) as server, farhand_batch(tasks, server, *flags) as process:
            code, out, err = await ending(process)
    finally:
        await remove_snapshot(image)
    result, summary = map(json.loads, out.splitlines())
    assert (code, result["score"], summary["tasks"]["passed"]) == (0, 1, 1), err
    assert "1/1 passed        org__repo-1" in err
    assert "\x1b" not in err
    assert result["patch"].endswith("--- a/code\n+++ b/code\n@@ -1 +1 @@\n-bug\n+fixed\n")
    assert json.loads((tmp_path / "p.jsonl").read_text())["model_patch"] == result["patch"]
    assert await containers(results) == []


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
async def test_an_interrupted_batch_goes_on_with_no_command_run_twice(tmp_path, results, how):
    lines = [{"id": name, "prompt": "echo one >> log\necho two >> log"} for name in "abc"]
    tasks, midway = write_lines(tmp_path / "tasks.jsonl", *lines), asyncio.Event()

    async def script(request):
        if len(server.requests) == 5:
            midway.set()
            await asyncio.Future()
        return obey(request)

    async with ChatServer(script) as server:
        async with farhand_batch(tasks, server, "--parallel", "1") as process:
            await midway.wait()
            async with farhand_batch(tasks, server) as second:
                code, _, err = await ending(second)
            assert (code, "Another batch is writing" in err) == (1, True)
            process.send_signal(how)
            code, out, _ = await ending(process)
        assert list(latest(results)) == ["a"]
        if how == signal.SIGINT:
            assert (code, "1 finished, 2 unfinished" in out, await containers(results)) == (130, True, [])
        async with farhand_batch(tasks, server) as process:
            code, out, _ = await ending(process)
    assert (code, out.splitlines()[0]) == (0, "3 tasks, 1 done before, 2 to run (1 resumed).")
    assert [result.patch.endswith("@@\n+one\n+two\n") for result in latest(results).values()] == [True] * 3
    assert (len(server.requests), await containers(results)) == (10, [])


@pytest.mark.slow
async def test_a_terminal_shows_what_runs_and_a_bad_key_ends_it(tmp_path, results):
    tasks = write_lines(tmp_path / "tasks.jsonl", {"id": "first", "prompt": "true"})
    screen, device = pty.openpty()
    shown = bytearray()
    asyncio.get_running_loop().add_reader(screen, lambda: shown.extend(os.read(screen, 1 << 16)))
    async with (
        ChatServer(obey, key="another") as server,
        farhand_batch(tasks, server, stdout=device, stderr=device) as process,
    ):
        assert await process.wait() == 1
        assert await containers(results) == []
    asyncio.get_running_loop().remove_reader(screen)
    os.close(device)
    os.close(screen)
    assert b"1 running" in shown
    assert b"OPENAI_API_KEY" in shown
    assert latest(results) == {}
