"""A command through a deepagents backend. deepagents has none for Docker."""

import asyncio

from benchmarks.hosts.timing import compare, default_image, docker_exec, plain_container
from harness import SyncSandbox
from harness.integrations.deepagents import FarhandSandbox


def main() -> None:
    image = default_image()
    with SyncSandbox.open(image) as box, plain_container(image) as container:
        backend = FarhandSandbox(box)

        def farhand(command: str) -> str:
            return backend.execute(command).output

        asyncio.run(compare("deepagents", "docker exec", farhand=farhand, docker=docker_exec(container)))


if __name__ == "__main__":
    main()
