"""The exchange in docs/protocol.md is played against a real agent."""

import re
from pathlib import Path

from google.protobuf import json_format, text_format

from sandbox_agent.shared.grpc_library import close_channel, open_channel
from sandbox_agent.shared.token import token_metadata
from sandbox_agent.wire import sandbox_pb2 as wire
from sandbox_agent.wire.sandbox_pb2_grpc import SandboxServiceStub
from tests.transport.agents import TOKEN

PAGE = Path(__file__).parents[2] / "docs" / "protocol.md"


def is_part_of(shown, real):
    match shown:
        case dict():
            return all(key in real and is_part_of(value, real[key]) for key, value in shown.items())
        case list():
            return all(any(is_part_of(item, each) for each in real) for item in shown)
    return shown == real


async def test_the_agent_answers_as_the_page_shows(agent):
    steps = re.findall(r"^([<>]) (.*(?:\n  .*)*)", PAGE.read_text(), re.MULTILINE)
    assert len(steps) == 10
    async with await agent.connect() as proxy:
        channel = open_channel(str(agent.socket))
        call = SandboxServiceStub(channel).Operate(metadata=token_metadata(TOKEN))
        for direction, shown in steps:
            text = shown.replace("BOOT", proxy.boot_id)
            if direction == ">":
                await call.write(text_format.Parse(text, wire.OperateRequest()))
                continue
            real = await call.read()
            while real.updates and not any(
                update.output or update.HasField("result") for update in real.updates
            ):
                real = await call.read()
            expected = text_format.Parse(text, wire.OperateResponse())
            assert is_part_of(json_format.MessageToDict(expected), json_format.MessageToDict(real)), real
        call.cancel()
        await close_channel(channel)
