"""Sessions that own their sandbox: resume, loss, fork and removal."""

import asyncio
import os
import socket

import docker
import pytest

from harness import Agent, Hooks, SandboxSpec, UsageError, WorkspaceSpec
from harness.agent.sessions import UnappliedWorkError
from harness.images import ImageError
from harness.llm.errors import ModelError
from harness.session.errors import SessionBusyError
from harness.testing import ScriptedModel, bash
from tests import foreign_images
from tests.agent.watching import assert_each_extends_the_last, newest, text_of


def containers(session):
    return docker.from_env().containers.list(all=True, filters={"label": f"farhand.session={session}"})


async def look(session, command, **options):
    """Resume a session, run one command, and return all that the model was then newly shown."""
    model = ScriptedModel([bash(command), "Seen."])
    await Agent(model, session=session, resume=True, **options).run("Look.")
    return text_of(model.requests[0].messages[-1], model.requests[1].messages[-1])


async def test_a_session_changes_a_copy_and_resumes_in_its_stopped_sandbox(sessions, project):
    model = ScriptedModel([bash("echo two >>notes.txt; echo kept >/opt/outside"), "Done."])
    outcome = await Agent(model, workspace=project).run("Go.")

    assert "+two" in outcome.patch
    assert (project / "notes.txt").read_text() == "one\n"
    assert [container.status for container in containers(outcome.session)] == ["exited"]

    again = ScriptedModel([bash("cat /opt/outside"), "Done."])
    await Agent(again, session=outcome.session, resume=True).run("More.")
    assert "restarted" in newest(again.requests[0])
    assert "kept" in newest(again.requests[1])
    assert_each_extends_the_last([*model.requests, *again.requests])

    with pytest.raises(UnappliedWorkError):
        await sessions.remove(outcome.session)
    assert outcome.workspace.apply() == ["notes.txt"]
    await sessions.remove(outcome.session)
    assert containers(outcome.session) == []
    assert await sessions.store.sessions() == []


async def test_a_sandbox_removed_under_a_command_is_replaced_from_the_last_checkpoint(
    sessions, project, events
):
    model = ScriptedModel(
        [
            bash("echo two >>notes.txt"),
            bash("echo begun; sleep 600", wait=600),
            bash("cat notes.txt"),
            "Done.",
        ]
    )
    agent = Agent(model, workspace=project, on_event=events)
    running = asyncio.create_task(agent.run("Go."))
    await events.until("call_output")

    await asyncio.to_thread(containers(agent.session)[0].remove, force=True)

    assert (await running).status == "finished"
    assert "interrupted" in newest(model.requests[2]).lower()
    assert "this is a new one" in newest(model.requests[2])
    assert "one\ntwo" in newest(model.requests[3])


@pytest.mark.slow
async def test_a_fork_has_the_history_and_files_of_its_turn_and_the_parent_never_changes(sessions, project):
    steps = [bash("echo two >>notes.txt"), bash("echo three >>notes.txt; echo whole >/opt/outside"), "Done."]
    parent = await Agent(ScriptedModel(steps), workspace=project).run("Go.")
    history = await sessions.store.read(parent.session)

    early = await sessions.fork(parent.session, at=1)
    latest = await sessions.fork(parent.session)
    probe = "tr '\\n' , <notes.txt; cat /opt/outside; echo fork >notes.txt"
    seen_early, seen_latest = await asyncio.gather(look(early, probe), look(latest, probe))

    assert "is a fork" in seen_early
    assert "one,two,cat: /opt/outside" in seen_early
    assert "one,two,three,whole" in seen_latest
    assert await sessions.store.read(parent.session) == history
    assert (await sessions.workspace(parent.session)).diff() == parent.patch_bytes
    with pytest.raises(UsageError, match="0 to 3"):
        await sessions.fork(parent.session, at=4)

    await sessions.remove(parent.session, force=True)
    assert b"+fork" in (await sessions.workspace(early)).diff()


async def test_a_second_coordinator_on_a_live_session_is_refused(box):
    async with Agent(ScriptedModel(["Done."]), sandbox=box) as agent:
        with pytest.raises(SessionBusyError):
            await Agent(ScriptedModel([]), sandbox=box, session=agent.session, resume=True).run("Me too.")


async def test_a_run_that_fails_before_any_call_leaves_no_container(sessions, project):
    outcome = await Agent(ScriptedModel([ModelError("Unreachable.")]), workspace=project).run("Go.")

    assert outcome.status == "failed"
    assert containers(outcome.session) == []
    assert "one" in await look(outcome.session, "cat notes.txt")


async def test_a_session_that_cannot_start_leaves_nothing(sessions, project, farhand_home):
    with socket.socket() as registry:  # It holds a port, and answers nobody.
        registry.bind(("127.0.0.1", 0))
        image = f"127.0.0.1:{registry.getsockname()[1]}/missing:1"
        with pytest.raises(ImageError):
            await Agent(ScriptedModel([]), workspace=project, sandbox=image).run("Go.")

    assert await sessions.store.sessions() == []
    assert list(farhand_home.glob("workspaces/*")) == []


async def test_a_checks_files_arrive_after_the_agent_and_stay_out_of_the_patch(sessions, project, tmp_path):
    (tmp_path / "check.sh").write_text("grep two notes.txt")
    model = ScriptedModel([bash("ls; echo two >>notes.txt"), "Done."])
    agent = Agent(
        model, workspace=project, check="sh check.sh", check_files={"check.sh": str(tmp_path / "check.sh")}
    )

    outcome = await agent.run("Go.")

    assert (outcome.check.passed, outcome.check.output.strip()) == (True, "two")
    assert "check.sh" not in newest(model.requests[1]) + outcome.patch + (await agent.run()).patch
    assert "check.sh" not in await look(outcome.session, "ls")


async def test_the_host_engine_works_on_a_private_copy(sessions, project):
    model = ScriptedModel([bash("pwd; echo two >>notes.txt"), "Done."])
    outcome = await Agent(
        model, sandbox=SandboxSpec(engine="host"), workspace=WorkspaceSpec(str(project))
    ).run("Go.")

    assert os.environ["FARHAND_HOME"] in newest(model.requests[1])
    assert "one\ntwo" in await look(await sessions.fork(outcome.session), "cat notes.txt; rm notes.txt")
    assert "one\ntwo" in await look(outcome.session, "cat notes.txt")
    assert "+two" in outcome.patch
    assert (project / "notes.txt").read_text() == "one\n"


async def test_the_model_and_the_host_both_learn_which_name_was_refused(sessions):
    refused = []
    model = ScriptedModel(
        [bash("curl -s https://refused.invalid/; curl -s https://refused.invalid/"), "Done."]
    )
    hooks = Hooks(host_refused=lambda host, port: refused.append(host))

    await Agent(model, sandbox=SandboxSpec(allow_hosts=["allowed.invalid"]), hooks=hooks).run("Go.")

    assert newest(model.requests[1]).count("Farhand refused refused.invalid (port 443)") == 1
    assert refused == ["refused.invalid"] * 2


async def test_a_project_in_the_image_is_found_at_its_workdir(sessions):
    image = await asyncio.to_thread(foreign_images.non_root)
    model = ScriptedModel([bash("pwd; echo new >made"), "Done."])

    outcome = await Agent(model, sandbox=image, workspace=WorkspaceSpec(mode="no-copy"), keep=False).run(
        "Go."
    )

    assert newest(model.requests[1]).startswith("/srv/app\n")
    assert "+new" in outcome.patch
    assert "new" in await look(outcome.session, "cat /srv/app/made")


async def test_setup_runs_with_no_workspace(sessions):
    model = ScriptedModel([bash("cat /tmp/ready"), "Done."])
    await Agent(model, sandbox=SandboxSpec(workdir="/"), setup="echo yes >/tmp/ready").run("Go.")
    assert newest(model.requests[1]).startswith("yes\n")
