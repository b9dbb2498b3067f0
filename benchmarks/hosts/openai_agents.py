"""A command through a sandbox session of the OpenAI Agents SDK: Farhand's, and the SDK's own Docker one.

A host's code calls the session's `exec`. A model calls the `exec_command` tool, which takes another path.
"""

import asyncio
import json
from contextlib import AsyncExitStack, closing

import docker
from agents import set_tracing_disabled
from agents.sandbox.capabilities.tools import ExecCommandTool
from agents.sandbox.sandboxes.docker import DockerSandboxClient, DockerSandboxClientOptions

from benchmarks.hosts.timing import Side, compare, default_image
from harness.integrations.openai_agents import FarhandSandboxClient


def by_exec(session) -> Side:
    async def run(command: str) -> str:
        return (await session.exec(command)).stdout.decode()

    return run


def by_tool(session) -> Side:
    tool = ExecCommandTool(session=session)

    async def run(command: str) -> str:
        answer = await tool.on_invoke_tool(None, json.dumps({"cmd": command}))
        return answer.partition("Process exited with code 0\nOutput:\n")[2]

    return run


async def main(image: str) -> None:
    async with AsyncExitStack() as stack:

        async def start(client, options=None):
            session = await client.create(options=options)
            stack.push_async_callback(client.delete, session)
            await session.start()
            return session

        ours = await start(FarhandSandboxClient(image))
        theirs = await start(
            DockerSandboxClient(stack.enter_context(closing(docker.from_env()))),
            DockerSandboxClientOptions(image=image, network_mode="none"),
        )
        for host, side in (("openai-agents", by_exec), ("openai-agents' exec_command", by_tool)):
            await compare(host, "DockerSandboxClient", farhand=side(ours), docker=side(theirs))


if __name__ == "__main__":
    set_tracing_disabled(True)
    asyncio.run(main(default_image()))
