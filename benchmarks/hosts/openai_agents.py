"""A command through a sandbox session of the OpenAI Agents SDK: Farhand's, and the SDK's own Docker one."""

import asyncio
from contextlib import AsyncExitStack, closing

import docker
from agents import set_tracing_disabled
from agents.sandbox.sandboxes.docker import DockerSandboxClient, DockerSandboxClientOptions

from benchmarks.hosts.timing import Side, compare, default_image
from harness.integrations.openai_agents import FarhandSandboxClient


async def main(image: str) -> None:
    async with AsyncExitStack() as stack:

        async def side(client, options=None) -> Side:
            session = await client.create(options=options)
            stack.push_async_callback(client.delete, session)
            await session.start()

            async def run(command: str) -> str:
                return (await session.exec(command)).stdout.decode()

            return run

        theirs = DockerSandboxClient(stack.enter_context(closing(docker.from_env())))
        await compare(
            "openai-agents",
            "DockerSandboxClient",
            farhand=await side(FarhandSandboxClient(image)),
            docker=await side(theirs, DockerSandboxClientOptions(image=image, network_mode="none")),
        )


if __name__ == "__main__":
    set_tracing_disabled(True)
    asyncio.run(main(default_image()))
