import json
import re
from pathlib import Path

import pytest
from agents import RunConfig, Runner
from agents.sandbox import LocalSnapshotSpec, Manifest, SandboxAgent, SandboxPathGrant, SandboxRunConfig
from agents.sandbox.entries import File
from agents.sandbox.errors import ExecTransportError, WorkspaceArchiveWriteError
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from harness.errors import UsageError
from harness.integrations.openai_agents import FarhandSandboxClient
from harness.sandbox import remove_sandbox

PROJECT = Manifest(entries={"add.py": File(content=b"print(2 - 3)\n")})
PATCH = "*** Begin Patch\n*** Update File: add.py\n@@\n-print(2 - 3)\n+print(2 + 3)\n*** End Patch\n"


def outputs(result):
    return [str(item.output) for item in result.new_items if item.type == "tool_call_output_item"]


def stored(client, session):
    return client.deserialize_session_state(
        json.loads(json.dumps(client.serialize_session_state(session.state)))
    )


async def test_the_sdk_finishes_a_task_and_leaves_no_container(client, own_containers, tmp_path):
    model = ScriptedModel(
        [
            [function_call("exec_command", {"cmd": "python add.py"}, call_id="1")],
            [ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", input=PATCH, call_id="2")],
            [function_call("exec_command", {"cmd": "python add.py; cat /proc/1/cmdline"}, call_id="3")],
            [assistant_message("Fixed.")],
        ]
    )
    agent = SandboxAgent(name="Fixer", model=model, default_manifest=PROJECT)
    sandbox = SandboxRunConfig(client=client, snapshot=LocalSnapshotSpec(base_path=tmp_path))
    result = await Runner.run(agent, "Fix add.py", run_config=RunConfig(sandbox=sandbox))
    before, _, after = outputs(result)
    assert result.final_output == "Fixed."
    assert before.endswith("Output:\n-1\n")
    assert "Output:\n5\n" in after
    assert "sandbox_agent" in after
    assert own_containers() == []


async def test_a_model_answers_a_command_that_outlasts_its_call(session):
    def answer(call):
        number = int(re.search(r"session ID (\d+)", str(call.input))[1])
        arguments = {"session_id": number, "chars": "Ada\n", "yield_time_ms": 30_000}
        return [function_call("write_stdin", arguments, call_id="2")]

    asking = {"cmd": "read name; echo Hello, $name", "tty": True, "yield_time_ms": 0}
    model = ScriptedModel(
        [
            [function_call("exec_command", asking, call_id="1")],
            ModelStep.respond(answer),
            [assistant_message(".")],
        ]
    )
    config = RunConfig(sandbox=SandboxRunConfig(session=session))
    result = await Runner.run(SandboxAgent(name="Greeter", model=model), "Greet", run_config=config)
    assert outputs(result)[1].endswith("exited with code 0\nOutput:\nAda\r\nHello, Ada\r\n")


async def test_a_closed_session_resumes_in_the_same_sandbox(client):
    async with await client.create(manifest=PROJECT) as session:
        await session.exec("echo changed > add.py; echo outside > /outside")
    assert not await session.running()
    with pytest.raises(ExecTransportError):
        await session.exec("true")
    async with await client.resume(stored(client, session)) as resumed:
        assert (await resumed.exec("cat add.py /outside")).stdout == b"changed\noutside\n"
    async with resumed:
        assert (await resumed.exec("cat add.py")).stdout == b"changed\n"


async def test_a_deleted_session_resumes_from_its_snapshot(client, tmp_path):
    manifest = Manifest(entries={"token": File(content=b"given", ephemeral=True)})
    async with await client.create(
        manifest=manifest, snapshot=LocalSnapshotSpec(base_path=tmp_path)
    ) as session:
        await session.exec("echo 'echo ran' > run; chmod +x run; ln -s /bin/sh shell; echo private > token")
    await client.delete(session)
    (snapshot,) = tmp_path.iterdir()
    assert b"private" not in snapshot.read_bytes()
    async with await client.resume(stored(client, session)) as resumed:
        assert (await resumed.exec("./shell -c ./run; cat token")).stdout == b"ran\ngiven"


async def test_a_damaged_snapshot_does_not_cost_the_workspace(client, tmp_path):
    async with await client.create(snapshot=LocalSnapshotSpec(base_path=tmp_path)) as session:
        await session.exec("echo work > file")
    next(tmp_path.iterdir()).write_bytes(b"not a tar file")
    state = stored(client, session)
    state.snapshot_fingerprint = None
    resumed = await client.resume(state)
    with pytest.raises(WorkspaceArchiveWriteError):
        await resumed.start()
    assert (await resumed.exec("cat file")).stdout == b"work\n"
    await client.delete(resumed)


async def test_a_session_does_not_resume_with_more_access_than_its_client_gives(client, own_labels):
    session = await client.create()
    with pytest.raises(UsageError, match="allow_hosts"):
        await FarhandSandboxClient(allow_hosts=["localhost"], labels=own_labels).resume(session.state)
    await client.delete(session)


async def test_a_granted_folder_is_mounted(client, tmp_path):
    (tmp_path / "facts").write_text("from the host")
    grant = SandboxPathGrant(path="/data", host_path=str(tmp_path), read_only=True)
    async with await client.create(manifest=Manifest(extra_path_grants=(grant,))) as session:
        assert (await session.read(Path("/data/facts"))).read() == b"from the host"
        assert b"Read-only" in (await session.exec("touch /data/new")).stderr


async def test_a_lost_sandbox_is_a_transport_error(client):
    async with await client.create() as session:
        await remove_sandbox(session._inner.box.id)
        with pytest.raises(ExecTransportError, match="gone"):
            await session.exec("true")
        assert not await session.running()
