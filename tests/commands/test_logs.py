"""The log that the Bash tool asks for."""

import asyncio

from sandbox_agent.wire import sandbox_pb2 as wire
from tests.commands.probes import agent_usage, output


def logged(script, user="", **fields):
    command = {"head_bytes": 100, "tail_bytes": 100, "log_bytes": 1 << 20, "merge_output": True, **fields}
    return wire.Operation(user=user, command=wire.Command(script=script, **command))


async def test_quick_short_command_has_no_log_and_a_long_one_has_it_all(routed_box):
    assert (await routed_box.perform(logged("echo hi"))).command.log_path == ""
    result = (await routed_box.perform(logged("echo first >&2; seq 1000", user="nobody"))).command
    assert not result.log_truncated
    text = await output(routed_box, ["cat", result.log_path], user="nobody")
    assert text.split() == ["first", *map(str, range(1, 1001))]


async def test_running_command_tells_its_pid_and_its_log(box):
    operation = logged("echo $$; sleep 600")
    operation.MergeFrom(wire.Operation(version=1, id="log of a sleeper", boot_id=box.operations.boot_id))
    updates = asyncio.Queue()
    box.operations.submit(operation, updates.put_nowait)
    while not (started := (await updates.get()).started).log_path:
        pass
    assert await output(box, ["cat", started.log_path]) == str(started.pid)
    box.operations.cancel(operation.id)


async def test_flood_is_counted_and_capped(routed_box):
    memory, *_ = await agent_usage(routed_box)
    result = (await routed_box.perform(logged("yes", timeout_seconds=0.5))).command
    assert (result.timed_out, result.log_truncated, result.stdout_bytes > 4 << 20) == (True, True, True)
    assert await output(routed_box, ["stat", "-c", "%s", result.log_path]) == str(1 << 20)
    assert (await agent_usage(routed_box))[0] < memory + 4


async def test_full_disk_costs_only_the_log_and_a_deleted_folder_is_made_again(new_box, route):
    box = await new_box(route=route, read_only=True, memory="256m")
    assert b"No space left" in (await box.run("cat /dev/zero >/tmp/fill", timeout=60)).stderr
    result = (await box.perform(logged("seq 100000"))).command
    assert (result.exit_code, result.stdout_bytes, result.log_truncated) == (0, 588895, True)
    assert await output(box, "rm -rf /tmp/*; echo ok") == "ok"
    result = (await box.perform(logged("seq 100000"))).command
    assert await output(box, ["tail", "-1", result.log_path]) == "100000"
