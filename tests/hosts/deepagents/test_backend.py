import asyncio

import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage

from harness.integrations.deepagents import FarhandSandbox


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def calling(tool, **arguments):
    return AIMessage("", tool_calls=[{"name": tool, "args": arguments, "id": tool}])


@pytest.mark.parametrize("blocking", [True, False])
async def test_a_deep_agent_writes_a_program_and_runs_it(backend, blocking):
    script = [
        calling("write_file", file_path="/tmp/agent/sum.py", content="print(sum(range(10)))"),
        calling("execute", command="python3 /tmp/agent/sum.py"),
        AIMessage("Done."),
    ]
    agent = create_deep_agent(model=ScriptedModel(messages=iter(script)), backend=backend)
    task = {"messages": [{"role": "user", "content": "Add them up."}]}
    state = agent.invoke(task) if blocking else await agent.ainvoke(task)
    assert state["messages"][-2].content.startswith("45\n")


def test_a_timeout_keeps_the_output_so_far_and_zero_lifts_it(backend):
    hasty = FarhandSandbox(backend.box, timeout=0.5)
    response = hasty.execute("echo begun >&2; sleep 60")
    assert (response.exit_code, response.output) == (124, "begun\n\n[Timed out, and was killed.]")
    assert hasty.execute("sleep 0.6", timeout=0).exit_code == 0


def test_a_models_bad_input_is_a_result(backend):
    assert "NUL" in backend.execute("echo \0").output
    responses = backend.upload_files([("/tmp/\0", b""), ("/etc/denied", b""), ("/tmp/fine", b"")])
    assert "NUL" in responses[0].error
    assert [response.error for response in responses[1:]] == ["permission_denied", None]


def test_write_replaces_a_file_and_glob_gives_absolute_paths_of_files(backend):
    """The contract of deepagents 0.7, where LangChain's suite still has that of 0.6."""
    for content in ("first", "second"):
        assert backend.write("/tmp/contract/folder/note", content).error is None
    assert backend.box.read_file("/tmp/contract/folder/note") == b"second"
    assert [match["path"] for match in backend.glob("*", "/tmp/contract").matches] == [
        "/tmp/contract/folder/note"
    ]


async def test_a_cancelled_command_is_killed(backend):
    backend.execute("mkfifo /tmp/held")
    with backend.box.start("cat /tmp/held", timeout=60) as reader:
        call = asyncio.create_task(backend.aexecute("exec > /tmp/held; echo begun; sleep 600"))
        assert await asyncio.to_thread(next, iter(reader.stdout)) == b"begun\n"
        call.cancel()
        assert (await asyncio.to_thread(reader.wait)).exit_code == 0
