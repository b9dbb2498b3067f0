"""Captured output is the same in memory and on disk, and what is cut for lack of room shows as a gap."""

import os
import random

import pytest

from sandbox_agent.jobs import capture
from sandbox_agent.jobs.capture import FREE_BYTES, OutputCapture, OutputStorage
from sandbox_agent.shared.output import OutputBuffer

PLENTY = 1 << 30


@pytest.fixture
def storage_of(tmp_path, monkeypatch):
    monkeypatch.setattr(capture, "_IN_MEMORY", ())  # The test's own folder may be on a tmpfs.
    return lambda memory, disk: OutputStorage(memory, disk, [str(tmp_path / "missing"), str(tmp_path)])


def catch_up(host, agent):
    while pieces := list(agent.pieces(host.size, 100_000)):
        for offset, data in pieces:
            host.place(offset, data)


def play(seed, storage):
    """Random writes, read by a host that lags. Gives the host's buffer, and one that missed nothing."""
    chance = random.Random(seed)
    limits = [chance.choice([0, 1000, 70_000, 300_001]) for _ in range(2)]
    agent, host, whole = OutputCapture(*limits, storage), OutputBuffer(*limits), OutputBuffer(*limits)
    written = bytearray()
    for _ in range(chance.randrange(40)):
        data = chance.randbytes(chance.choice([1, 5000, 65_536]))
        written += data
        agent.append(data)
        whole.append(data)
        assert agent.in_memory <= storage.memory.limit + FREE_BYTES
        assert storage.disk.used <= storage.disk.limit
        if chance.random() < 0.1:
            catch_up(host, agent)
    catch_up(host, agent)
    host.place(agent.size, b"")
    agent.close()
    assert (storage.memory.used, storage.disk.used) == (0, 0)
    assert host.size == len(written)
    assert written.startswith(host.head)
    assert written.endswith(host.tail)
    return host, whole


@pytest.mark.parametrize("memory", [0, 200_000, PLENTY])
def test_host_gets_the_whole_head_and_tail_wherever_they_were_kept(storage_of, tmp_path, memory):
    descriptors = len(os.listdir("/proc/self/fd"))
    for seed in range(40):
        host, whole = play(seed, storage_of(memory, PLENTY))
        assert (host.head, host.tail) == (whole.head, whole.tail)
    assert os.listdir(tmp_path) == []
    assert len(os.listdir("/proc/self/fd")) <= descriptors


@pytest.mark.parametrize("shortage", ["no folder", "over its share", "a full disk"])
def test_without_room_the_middle_is_cut_and_counted(storage_of, monkeypatch, shortage):
    def fill_up(descriptor, data, position, real=os.pwrite):
        return real(descriptor, data[: max(0, 150_000 - position)], position)

    if shortage == "a full disk":
        monkeypatch.setattr(os, "pwrite", fill_up)
    cuts = 0
    for seed in range(40):
        disk = 100_000 if shortage == "over its share" else PLENTY
        host, whole = play(
            seed, OutputStorage(0, PLENTY, []) if shortage == "no folder" else storage_of(0, disk)
        )
        assert len(host.head) >= min(len(whole.head), FREE_BYTES // 2)
        cuts += host.dropped > whole.dropped
    assert cuts > 5
