"""A command, and the first result of a new sandbox, from E2B's SDK through `farhand serve`."""

import asyncio
import tempfile
from contextlib import closing
from pathlib import Path

import httpx
from e2b import Sandbox

from benchmarks.hosts.timing import compare, default_image, docker_exec, plain_container
from tests.hosts.e2b.servers import Server, until

_SPARES = 2


async def main(server: Server, container: str) -> None:
    box, taken = Sandbox.create(timeout=3600, **server.client()), list[Sandbox]()

    def first_result(script: str) -> str:
        taken.append(Sandbox.create(**server.client()))
        return taken[-1].commands.run(script).stdout

    def settle() -> None:
        """Leave the server as it is between clients: with its spares ready, and nothing starting."""
        while taken:
            taken.pop().kill()
        key, full = {"x-api-key": server.env["E2B_API_KEY"]}, f'{{state="spare"}} {_SPARES}'
        until(lambda: full in httpx.get(f"{server.url}/metrics", headers=key, trust_env=False).text)

    baseline = docker_exec(container)
    settle()
    await compare(
        "e2b", "docker exec", farhand=lambda text: box.commands.run(text).stdout, docker=baseline, times=5
    )
    title = "A new sandbox's first result through e2b"
    await compare(
        "e2b", "docker exec", farhand=first_result, docker=baseline, times=1, title=title, before=settle
    )


if __name__ == "__main__":
    with (
        plain_container(default_image()) as container,
        tempfile.TemporaryDirectory() as folder,
        closing(Server(Path(folder), "--warm", str(_SPARES))) as server,
    ):
        asyncio.run(main(server, container))
