"""A command through Inspect AI's sandbox interface.

Inspect's Docker provider refuses engines older than 24, so the baseline is `docker exec`, started by
Inspect's own `subprocess`. The provider starts `docker compose exec` in the same way.
"""

import asyncio

from inspect_ai.util import subprocess

from benchmarks.hosts.timing import compare, default_image, plain_container
from harness import Sandbox
from harness.integrations.inspect import InspectEnvironment


async def main(image: str, container: str) -> None:
    async with Sandbox.open(image) as box:
        environment = InspectEnvironment(box)

        async def farhand(command: str) -> str:
            return (await environment.exec(["bash", "-c", command])).stdout

        async def docker(command: str) -> str:
            return (await subprocess(["docker", "exec", container, "bash", "-c", command])).stdout

        await compare("inspect", "docker exec", farhand=farhand, docker=docker)


if __name__ == "__main__":
    with plain_container(image := default_image()) as container:
        asyncio.run(main(image, container))
