"""Builds calls, and the states that a sandbox would report for them."""

import json

from harness.llm.types import Call
from harness.skills import Skill
from harness.tools import ToolRegistry, default_tools
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire

SKILL = Skill(name="charts", description="Draws charts.", source="/host/charts", path="/skills/charts")
REGISTRY = ToolRegistry(default_tools(skills=[SKILL]))


def call(tool, /, **arguments):
    return Call(id="1", name=tool, arguments=json.dumps(arguments))


def answer(call, **update):
    (operation,) = REGISTRY.translate(call).operations
    return REGISTRY.format(call, [OperationState.of(operation, wire.Update(**update))])


def printed(data):
    return [wire.Output(stream=wire.STREAM_STDOUT, data=data)]


def ended(data=b"", **result):
    command = wire.CommandResult(stdout_bytes=len(data), **(result or {"exit_code": 0}))
    return answer(call("Bash", command="x"), output=printed(data), result=wire.Result(command=command))


def text(output):
    return output.content[0].text
