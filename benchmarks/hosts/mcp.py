"""A command from the official MCP client, over stdio, through `farhand mcp`."""

import asyncio
import os
import sys

from mcp import Client, StdioServerParameters
from mcp.types import TextContent

from benchmarks.hosts.timing import compare, default_image, docker_exec, plain_container


async def main(image: str, container: str) -> None:
    arguments = ["-m", "farhand", "mcp", "--image", image]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))
    async with Client(server) as client:

        async def farhand(command: str) -> str:
            (answer,) = (await client.call_tool("Bash", {"command": command})).content
            assert isinstance(answer, TextContent)
            return answer.text.removesuffix("[Exit code 0.]")

        await compare("mcp", "docker exec", farhand=farhand, docker=docker_exec(container))


if __name__ == "__main__":
    with plain_container(image := default_image()) as container:
        asyncio.run(main(image, container))
