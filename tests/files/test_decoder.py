"""The life of the process that decodes pictures."""

import asyncio
import os
import signal

import pytest

from harness.sandbox.transfer import BadContentError
from sandbox_agent.operations import view_image
from sandbox_agent.process.processes import ProcessManager
from tests.files.pictures import assert_shows_quarters, encoded, quarters


@pytest.fixture
def decoders(monkeypatch, inside):
    """Each decoder that is started."""
    (inside / "p.png").write_bytes(encoded(quarters(), "PNG"))
    started, spawn = [], ProcessManager.spawn

    def record(self, argv, **options):
        child = spawn(self, argv, **options)
        if argv[-1].endswith("decoder"):
            started.append(child)
        return child

    monkeypatch.setattr(ProcessManager, "spawn", record)
    return started


async def test_decoder_is_reused_and_leaves_when_idle(local, decoders, monkeypatch):
    await local.view_image("p.png")
    monkeypatch.setattr(view_image, "IDLE_SECONDS", 0.01)
    await local.view_image("p.png")
    assert [await decoder.wait() for decoder in decoders] == [0]


async def test_many_pictures_at_once_share_two_decoders(local, decoders):
    for picture in await asyncio.gather(*(local.view_image("p.png") for _ in range(40))):
        assert_shows_quarters(picture)
    assert len(decoders) == 2


async def test_stuck_decoder_is_killed_at_the_time_limit(local, decoders, monkeypatch):
    await local.view_image("p.png")
    os.kill(decoders[0].pid, signal.SIGSTOP)
    monkeypatch.setattr(view_image, "DECODE_SECONDS", 0.05)
    with pytest.raises(BadContentError, match="not decoded within"):
        await local.view_image("p.png")
    assert await decoders[0].wait() == -signal.SIGKILL


async def test_cancelling_kills_the_decoder(local, decoders):
    await local.view_image("p.png")
    os.kill(decoders[0].pid, signal.SIGSTOP)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(local.view_image("p.png"), 0.2)
    assert await decoders[0].wait() == -signal.SIGKILL
    assert_shows_quarters(await local.view_image("p.png"))
