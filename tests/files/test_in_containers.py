"""What only a real sandbox shows: other users, mounts, limits, and both routes."""

import asyncio
import errno
import os
import re
import secrets
import tracemalloc

import pytest
from PIL import Image

from harness.sandbox.transfer import BadContentError, TooLargeError
from tests.files.boxes import make_project, snapshot
from tests.files.pictures import assert_shows_quarters, encoded, quarters

USER = "4321:4321"


async def shell(box, script):
    done = await box.run(script)
    assert done.exit_code == 0, done.stderr
    return done.stdout.decode().split()


@pytest.fixture
async def folder(box):
    """Open to every user."""
    path = f"/tmp/{secrets.token_hex(6)}"
    await shell(box, f"mkdir -m 777 {path}")
    return path


async def test_everything_travels_on_each_route(routed_box, tmp_path):
    project, path = make_project(tmp_path / "project"), f"/tmp/{secrets.token_hex(6)}"
    await routed_box.upload(project, path)
    await routed_box.download(path, tmp_path / "back")
    assert snapshot(tmp_path / "back") == snapshot(project)
    data = os.urandom(20_000_001)
    await routed_box.write_file(f"{path}/f", data)
    assert await routed_box.read_file(f"{path}/f") == data
    with pytest.raises(TooLargeError):
        await routed_box.read_file(f"{path}/f", max_bytes=1_000_000)
    with pytest.raises(IsADirectoryError):
        await routed_box.write_file(path, data)
    with pytest.raises(FileNotFoundError):
        await routed_box.download(f"{path}/absent", tmp_path / "absent")
    for kind in ("PNG", "JPEG", "WEBP", "AVIF", "TIFF"):
        await routed_box.write_file(f"{path}/é 图", encoded(quarters((2400, 100)), kind))
        assert_shows_quarters(await routed_box.view_image(f"{path}/é 图"))
    await shell(routed_box, f"rm -r {path}")


async def test_another_user_meets_real_permissions(box, folder, tmp_path):
    secret = f"{folder}/secret"
    await box.write_file(secret, encoded(quarters(), "PNG"), mode=0o640)
    await box.view_image(secret)
    for call in (
        box.read_file(secret, user=USER),
        box.view_image(secret, user=USER),
        box.write_file(secret, b"", user=USER),
        box.write_file("/etc/new", b"", user=USER),
        box.upload(tmp_path, "/etc/new", user=USER),
    ):
        with pytest.raises(PermissionError):
            await call
    with pytest.raises(PermissionError, match=secret):
        await box.download(folder, tmp_path, user=USER)


async def test_users_working_at_once_each_own_what_they_make(box, folder, tmp_path):
    (tmp_path / "f").touch()
    users = [0, 4321, 4322] * 8
    await asyncio.gather(
        *(box.write_file(f"{folder}/{n}/f", b"", user=f"{user}:{user}") for n, user in enumerate(users)),
        *(box.upload(tmp_path, f"{folder}/up{n}", user=f"{user}:{user}") for n, user in enumerate(users)),
        *(shell(box, "test $(id -u) = 0") for _ in users),
    )
    paths = " ".join(f"{n} {n}/f up{n} up{n}/f" for n in range(len(users)))
    owners = await shell(box, f"cd {folder}; stat -c %u:%g {paths}")
    assert owners == [f"{user}:{user}" for user in users for _ in range(4)]


async def test_crowded_folder_arrives_whole_and_as_its_user(box, folder, tmp_path):
    (project := tmp_path / "project").mkdir()
    for number in range(150):
        (project / str(number)).write_bytes(os.urandom(number * 7))
    await box.upload(project, f"{folder}/copy", user=USER)
    await box.download(f"{folder}/copy", tmp_path / "back")
    assert snapshot(tmp_path / "back") == snapshot(project)
    assert await shell(box, f"stat -c %u:%g {folder}/copy/* | sort -u") == [USER]


async def test_large_file_and_commands_see_each_others_bytes(box, folder):
    data = os.urandom(3_000_001)
    await box.write_file(f"{folder}/f", data)
    await shell(box, f"cd {folder}; ln f link; printf end >> f")
    assert await box.read_file(f"{folder}/f") == data + b"end"
    await box.write_file(f"{folder}/f", data[::-1])
    assert (await box.run(f"tail -c 1000 {folder}/link")).stdout == data[999::-1]


async def test_write_keeps_the_owner_whoever_writes(box, folder):
    await shell(box, f"cd {folder}; mkdir shut; touch f shut/f; chown 7:8 f shut/f; chmod 666 f shut/f")
    for name in ("f", "shut/f"):
        for user in (None, USER):
            await box.write_file(f"{folder}/{name}", f"by-{user}", user=user)
            seen = await shell(box, f"cd {folder}; stat -c %u:%g:%a {name}; cat {name}")
            assert seen == ["7:8:666", f"by-{user}"]
    assert await shell(box, f"ls -A {folder}") == ["f", "shut"]


async def test_bind_mounted_file_is_written_in_place(box):
    hosts = await box.read_file("/etc/hosts") + b"# written\n"
    await box.write_file("/etc/hosts", hosts)
    assert (await box.run("cat /etc/hosts")).stdout == hosts


async def test_full_disk_leaves_the_old_file(box):
    path = f"/dev/shm/{secrets.token_hex(6)}"
    free, block = map(int, await shell(box, "stat -f -c '%a %S' /dev/shm"))

    async def too_much():
        for _ in range(free * block // (1 << 20) + 2):
            yield bytes(1 << 20)

    await box.write_file(path, b"old")
    with pytest.raises(OSError, match="No space") as caught:
        await box.write_file(path, too_much())
    assert caught.value.errno == errno.ENOSPC
    assert await shell(box, f"cat {path}; rm {path}; ls -A /dev/shm | grep farhand; true") == ["old"]


async def test_decoder_that_is_killed_or_runs_out_of_memory_costs_only_its_call(new_box):
    box = await new_box(engine="docker", memory="128m")
    await box.write_file("small.png", encoded(quarters(), "PNG"))
    await box.write_file("huge.png", encoded(Image.new("1", (14_000, 14_000)), "PNG", compress_level=1))
    assert_shows_quarters(await box.view_image("small.png"))
    await box.run("kill -9 -1")
    assert_shows_quarters(await box.view_image("small.png"))
    with pytest.raises(BadContentError, match="memory"):
        await box.view_image("huge.png")
    assert_shows_quarters(await box.view_image("small.png"))
    assert b"_imaging" not in await box.read_file("/proc/1/maps")


@pytest.mark.slow
async def test_large_folder_travels_in_bounded_memory(new_box, tmp_path):
    box = await new_box()

    async def agent_peak():
        return int(re.search(rb"VmHWM:\s*(\d+)", await box.read_file("/proc/1/status"))[1]) << 10

    with open(tmp_path / "f", "wb") as file:
        file.truncate(512 << 20)
    before = await agent_peak()
    tracemalloc.start()
    try:
        await box.upload(tmp_path, "in")
        (tmp_path / "f").unlink()
        await box.download("in", tmp_path)
        host_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (tmp_path / "f").stat().st_size == 512 << 20
    (tmp_path / "f").unlink()
    assert host_peak < 64 << 20
    assert await agent_peak() - before < 64 << 20


async def test_upload_near_the_limit_on_processes_is_refused_no_thread(new_box, tmp_path):
    for number in range(100):
        (tmp_path / str(number)).write_text("x")
    box = await new_box(processes=64)
    fill = """
import glob, threading
count, *_ = glob.glob("/sys/fs/cgroup/pids.current") + glob.glob("/sys/fs/cgroup/pids/pids.current")
while int(open(count).read()) < 61:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
print(flush=True)
input()
"""
    async with box.start(["python", "-c", fill], open_stdin=True) as server:
        await server.stdout.receive()
        await box.upload(tmp_path, "in")
        await server.write("\n")
        done = await server.wait()
    assert (done.exit_code, done.out_of_processes) == (0, False)
