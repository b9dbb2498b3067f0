import asyncio
from collections import Counter

import pytest

from harness.batch import read_results
from harness.testing.servers import ChatServer
from tests.batch.parts import containers, ending, farhand_batch, obey, prompt_of, write_lines
from tests.sizes import size

TASKS, PARALLEL = size((120, 40), (500, 100))
USUAL_LIMIT = ("sh", "-c", 'ulimit -Sn 256 && exec "$@"', "sh")


@pytest.mark.slow
@pytest.mark.timeout(900)
async def test_many_tasks_in_many_sandboxes_survive_a_kill(tmp_path, results):
    (tmp_path / "code.py").write_text("pass\n")
    lines = [{"id": n, "prompt": f"echo {n} >> log", "check": f"grep -x {n} log"} for n in range(TASKS)]
    tasks, all_up, go = write_lines(tmp_path / "tasks.jsonl", *lines), asyncio.Event(), asyncio.Event()

    async def script(request):
        if len(server.requests) == PARALLEL:
            all_up.set()
        await go.wait()
        return obey(request)

    async with ChatServer(script) as server:
        flags = ("--parallel", str(PARALLEL), "--retries", "0")
        async with farhand_batch(tasks, server, *flags, before=USUAL_LIMIT, stderr=None) as process:
            await all_up.wait()
            assert [info.state for info in await containers(results)] == ["running"] * PARALLEL
            go.set()
            for _ in range(TASKS // 2):
                assert await process.stdout.readline()
            process.kill()
        done = {f"echo {result.id} >> log" for result in read_results(results)}
        asked = len(server.requests)
        assert TASKS // 2 - 1 <= len(done) < TASKS
        assert await containers(results)
        async with farhand_batch(tasks, server, *flags, before=USUAL_LIMIT) as process:
            code, _, err = await ending(process)

    found = list(read_results(results))
    assert (code, Counter(result.status for result in found)) == (0, {"passed": TASKS}), err
    assert sorted(int(result.id) for result in found) == list(range(TASKS))
    assert all(result.patch.endswith(f"@@\n+{result.id}\n") for result in found)
    assert done.isdisjoint(map(prompt_of, server.requests[asked:]))
    assert await containers(results) == []
