import asyncio
import os
import sys

import pytest

from harness import Agent, Sessions
from harness.testing import ScriptedModel

HOST = """
import asyncio, sys
from harness import Agent, SandboxSpec
from harness.testing import ScriptedModel, bash

model = ScriptedModel([bash("echo work >work.txt"), "Done."])
spec = SandboxSpec(engine="host")
agent = Agent(model, session="s", sandbox=spec, workspace=sys.argv[1], check=sys.argv[2])
asyncio.run(agent.run("Go"))
"""


@pytest.mark.slow
async def test_a_resume_ends_the_check_that_a_killed_host_left_running(tmp_path):
    (project := tmp_path / "project").mkdir()
    (project / "notes.txt").write_text("one\n")
    os.mkfifo(pipe := tmp_path / "pid")
    # Only the first check finds the pipe. It then writes into the workspace for as long as it lives.
    check = f"[ -p {pipe} ] || exit 0; echo $$ >{pipe}; while :; do touch litter; sleep 0.01; done"
    host = await asyncio.create_subprocess_exec(sys.executable, "-c", HOST, project, check)
    pid = int(await asyncio.to_thread(pipe.read_text))
    host.kill()
    await host.wait()
    pipe.unlink()
    os.kill(pid, 0)

    try:
        outcome = await Agent(ScriptedModel([]), session="s", resume=True, keep=True).run()
        assert outcome.check.passed
        assert [change.path for change in outcome.changes] == ["work.txt"]
    finally:
        async with Sessions() as sessions:
            await sessions.remove("s", force=True)


@pytest.mark.slow
async def test_a_visitor_after_a_crash_in_a_check_keeps_their_work_and_gets_none_of_its(
    sessions, project, tmp_path
):
    os.mkfifo(pipe := tmp_path / "pid")
    check = (
        f"[ -p {pipe} ] || exit 0; touch litter; echo $$ >{pipe}; while :; do touch litter; sleep 0.01; done"
    )
    host = await asyncio.create_subprocess_exec(sys.executable, "-c", HOST, project, check)
    await asyncio.to_thread(pipe.read_text)
    host.kill()
    await host.wait()
    pipe.unlink()

    async with sessions.sandbox("s") as box:
        await box.run("touch mine")
    outcome = await Agent(ScriptedModel(["Still done."]), session="s", resume=True).run()
    assert outcome.check.passed
    assert [change.path for change in outcome.changes] == ["mine", "work.txt"]
