"""What a careless command can do to the way in, done where it harms only a sandbox of the test's own."""

from harness.sandbox import Sandbox
from harness.sandbox.engines.docker.config import SOCKET_FOLDER


async def test_the_agent_is_reached_after_its_socket_and_tmp_are_emptied(new_box, route):
    box = await new_box(route=route)
    assert (await box.run(f"rm -rf {SOCKET_FOLDER}/* /tmp/* /tmp/.[!.]*", user="root")).exit_code == 0
    other = await Sandbox.attach(box.ticket)
    try:
        data = bytes(range(256)) * 30_000
        await other.write_file("/tmp/data", data)
        assert await box.read_file("/tmp/data") == data
    finally:
        await other.detach()
