"""The small parts that commands are built from."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox_agent.jobs.completed_ids import CompletedIds
from sandbox_agent.operations.command.logs import LogStore
from sandbox_agent.operations.command.variables import merge_paths
from sandbox_agent.process.cgroup import Cgroup
from sandbox_agent.process.users import find_user
from sandbox_agent.shared.channel import Channel
from sandbox_agent.shared.output import OutputBuffer

IDS = [f"{prefix}{number}" for prefix in ("a.", "a.0", "b.", ".", "") for number in range(8)] + ["a.٣", "a."]


@given(st.lists(st.sampled_from(IDS)))
def test_spent_ids_are_a_set(added):
    spent = CompletedIds()
    for operation_id in added:
        spent.add(operation_id)
    assert {operation_id for operation_id in IDS if operation_id in spent} == set(added)


@given(st.permutations(range(30)))
def test_counted_ids_take_the_room_of_one_in_any_order(numbers):
    spent = CompletedIds()
    for number in numbers:
        spent.add(f"host.{number}")
    assert len(spent) == 1


@given(st.integers(0, 8), st.integers(0, 8), st.lists(st.tuples(st.binary(max_size=12), st.booleans())))
def test_host_ends_with_the_same_head_and_tail_whenever_it_listened(head, tail, writes):
    agent, host = OutputBuffer(head, tail), OutputBuffer(head, tail)
    for data, listening in [*writes, (b"", True)]:
        agent.append(data)
        for offset, piece in agent.pieces(host.size) if listening else ():
            host.place(offset, piece)
    host.place(agent.size, b"")
    whole = b"".join(data for data, _ in writes)
    rest = whole[head:]
    assert (host.head, host.tail, host.size) == (whole[:head], rest[max(0, len(rest) - tail) :], len(whole))


async def test_channel_drops_repeats_refuses_gaps_and_rereads_until_confirmed():
    channel = Channel()
    await channel.write(b"abc", 0)
    await channel.write(b"bcde", 1)
    with pytest.raises(ValueError, match="missing"):
        await channel.write(b"x", 6)
    assert await channel.read(1) == await channel.read(1) == b"bcde"
    channel.confirm(3)
    with pytest.raises(ValueError, match="not between"):
        await channel.read(1)
    channel.end()
    assert [chunk async for chunk in channel] == [b"de"]


@pytest.mark.parametrize(
    "files",
    [
        {"memory.events": "low 0\nmax 90\noom 4\noom_kill 3\noom_group_kill 0\n", "pids.events": "max 5\n"},
        {
            "memory/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 3\n",
            "pids/pids.events": "max 5\n",
        },
    ],
    ids=["v2", "v1"],
)
def test_strikes_are_read_from_either_version_of_cgroups(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    cgroup = Cgroup(None, str(tmp_path))
    assert cgroup.limit_hits() == (3, 5)
    cgroup.close()


def test_oldest_logs_make_way_and_open_ones_stop_at_the_budget(tmp_path):
    logs = LogStore(str(tmp_path / "logs"), budget=250)
    made = [logs.open(find_user(""), limit=100) for _ in range(4)]
    made[0].write(bytes(100))
    made[0].close()
    for log in made[1:]:
        log.write(bytes(100))
        assert sum(path.stat().st_size for path in tmp_path.rglob("*.log")) <= 250
    assert not os.path.exists(made[0].path)
    assert [(os.path.getsize(log.path), log.truncated) for log in made[1:]] == [
        (100, False),
        (100, False),
        (50, True),
    ]
    for log in made[1:]:
        log.close()
    logs.remove_all()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("start_up", "merged"),
    [
        ("/conda/bin:/venv/bin:/usr/bin", "/conda/bin:/venv/bin:/usr/bin"),
        ("/usr/local/bin:/usr/bin:/games", "/venv/bin:/usr/bin:/usr/local/bin:/games"),
        ("/cargo/bin:/usr/bin", "/cargo/bin:/venv/bin:/usr/bin"),
        ("", "/venv/bin:/usr/bin"),
    ],
)
def test_start_up_files_add_to_the_path_but_cannot_hide_the_images_folders(start_up, merged):
    assert merge_paths("/venv/bin:/usr/bin", start_up) == merged
