import asyncio
import errno
import os
import shutil
import subprocess

import pytest

from harness.errors import UsageError
from harness.sandbox.transfer import TooLargeError
from harness.sandbox.transfer.files import INLINE_BYTES


@pytest.mark.parametrize("size", [0, 1, INLINE_BYTES, INLINE_BYTES + 1, 20_000_003])
async def test_bytes_survive_and_small_files_take_one_round_trip(local, inside, size):
    data = os.urandom(size)
    await local.write_file("new/parents/f", data)
    assert (inside / "new/parents/f").read_bytes() == data
    assert (inside / "new/parents/f").stat().st_mode & 0o7777 == 0o644
    assert await local.read_file("new/parents/f") == data
    assert local.performed == (2 if size <= INLINE_BYTES else 3)


async def test_file_whose_stated_size_is_zero_is_read_whole(local):
    assert b"\nVmRSS:" in await local.read_file("/proc/self/status")


async def test_errors_are_pythons_own(local, inside):
    (inside / "file").touch()
    (inside / "loop").symlink_to("loop")
    with pytest.raises(FileNotFoundError) as missing:
        await local.read_file("absent")
    assert missing.value.filename == "absent"
    for call in (local.read_file("."), local.write_file(".", b""), local.write_file("new/", b"")):
        with pytest.raises(IsADirectoryError):
            await call
    with pytest.raises(NotADirectoryError):
        await local.write_file("file/under", b"")
    with pytest.raises(OSError, match="symbolic links") as loop:
        await local.write_file("loop", b"")
    assert loop.value.errno == errno.ELOOP
    for path in ("a\0b", "\ud800"):
        with pytest.raises(UsageError):
            await local.read_file(path)


async def test_fifo_and_device_are_refused_at_once(local, inside):
    os.mkfifo(inside / "pipe")
    for call in (
        local.read_file("pipe"),
        local.write_file("pipe", b"x"),
        local.download("pipe", inside / "x"),
    ):
        with pytest.raises(OSError, match="named pipe"):
            await call
    with pytest.raises(OSError, match="device"):
        await local.read_file("/dev/zero")


@pytest.mark.parametrize("size", [101, 50_000_000])
async def test_read_is_capped(local, inside, size):
    with open(inside / "f", "wb") as file:
        file.truncate(size)
    with pytest.raises(TooLargeError, match="max_bytes"):
        await local.read_file("f", max_bytes=size // 2)


async def test_write_keeps_mode_and_links(local, inside):
    (inside / "f").write_text("the old content")
    (inside / "f").chmod(0o750)
    (inside / "soft").symlink_to("f")
    await local.write_file("soft", "é")
    assert (inside / "soft").is_symlink()
    assert (inside / "f").read_text() == "é"
    os.link(inside / "f", inside / "hard")
    for text in ("a longer one", "short"):
        await local.write_file("f", text)
        assert (inside / "hard").read_text() == text
    assert (inside / "f").stat().st_mode & 0o7777 == 0o750
    await local.write_file("f", "", mode=0o600)
    assert (inside / "hard").stat().st_mode & 0o7777 == 0o600
    assert sorted(os.listdir(inside)) == ["f", "hard", "soft"]


async def test_running_program_can_be_replaced(local, inside):
    shutil.copy(shutil.which("cat"), inside / "cat")
    with subprocess.Popen([inside / "cat"], stdin=subprocess.PIPE):
        await local.write_file("cat", b"new")
    assert (inside / "cat").read_bytes() == b"new"


@pytest.mark.parametrize("name", ["old", "linked", "new"])
async def test_write_that_is_cut_off_changes_nothing(local, inside, name):
    (inside / "old").write_text("old")
    (inside / "linked").write_text("old")
    os.link(inside / "linked", inside / "twin")
    begun = asyncio.Event()

    async def stalls():
        for _ in range(20):
            yield bytes(1 << 20)
        begun.set()
        await asyncio.Event().wait()

    task = asyncio.create_task(local.write_file(name, stalls()))
    await begun.wait()
    task.cancel()
    await asyncio.wait([task])
    assert {path.name: path.read_text() for path in inside.iterdir()} == dict.fromkeys(
        ["old", "linked", "twin"], "old"
    )


async def test_write_fails_without_waiting_for_its_input(local):
    async def silent():
        await asyncio.Event().wait()
        yield b""

    with pytest.raises(IsADirectoryError):
        await local.write_file(".", silent())
