"""Images that nobody prepared for Farhand."""

import asyncio
import os
from contextlib import closing
from pathlib import Path

import docker as docker_py
import pytest

from harness.errors import UsageError
from harness.images import layers
from harness.images.progress import silent
from harness.sandbox import ArchitectureError, Mount, Sandbox, SandboxLostError
from tests import foreign_images
from tests.sandbox.engine import container, containers, docker

ADDED = {"EDITOR", "VISUAL", "GIT_EDITOR", "PAGER", "SHELL"}
"""The documented difference from `docker exec`."""
IMAGES = ["busybox", "musl", "old_glibc", "non_root", pytest.param("debian", marks=pytest.mark.slow)]
HOSTILE = {
    "PYTHONPATH": "/nowhere",
    "PYTHONHOME": "/nowhere",
    "LD_PRELOAD": "/lib/libc.musl-x86_64.so.1",
    "LD_LIBRARY_PATH": "/lib",
}


def variables(text):
    return dict(line.split("=", 1) for line in text.splitlines())


@pytest.mark.parametrize("kind", IMAGES)
@pytest.mark.parametrize("hard", [False, True], ids=["plain", "read-only-tunnel"])
async def test_commands_and_files_work_with_no_install(new_box, kind, hard):
    image = getattr(foreign_images, kind)()
    box = await new_box(image, read_only=hard, route="tunnel" if hard else "direct")
    await box.write_file("in.txt", "hello")
    done = await box.run("cat in.txt > out.txt && touch /tmp/x && ! command -v python3 && echo ok")
    assert (done.stdout, done.stderr) == (b"ok\n", b"")
    assert await box.read_file("out.txt") == b"hello"
    assert box.environment.shell.endswith("/bash" if kind in ("debian", "old_glibc") else "/sh")
    assert (b"Read-only" in (await box.run("touch /etc/x", user="0")).stderr) == hard


async def test_with_no_shell_argv_and_files_still_work(new_box):
    box = await new_box(foreign_images.no_shell())
    await box.write_file("a", "text")
    assert (await box.run(["cat", "a"])).stdout == b"text"
    assert box.environment.shell == ""
    with pytest.raises(UsageError, match="shell"):
        await box.run("true")


async def test_folder_user_and_variables_are_the_image_s(new_box):
    box = await new_box(foreign_images.non_root())
    assert (await box.run("pwd; id -u; echo $GREETING")).stdout == b"/srv/app\n4321\nhello from the image\n"


@pytest.mark.parametrize("read_only", [False, True])
async def test_a_workdir_that_the_image_lacks_is_made_for_its_user(new_box, read_only):
    box = await new_box(foreign_images.non_root(), workdir="/deep/new/folder", read_only=read_only)
    assert (await box.run("touch a && pwd")).stdout == b"/deep/new/folder\n"


async def test_a_read_only_root_keeps_the_image_s_files_in_the_workdir(new_box, busybox):
    box = await new_box(busybox, workdir="/usr", read_only=True)
    assert (await box.run("touch new && ls bin/env")).stdout == b"bin/env\n"


async def test_variables_that_would_stop_python_reach_only_commands(new_box, route):
    config = {"Env": [foreign_images.PATH, *map("=".join, HOSTILE.items())], "User": "nobody"}
    image = foreign_images.with_config(**config)
    box = await new_box(image, route=route)
    ours = variables((await box.run(["env"])).stdout.decode())
    hostname = f"--hostname={ours['HOSTNAME']}"
    theirs = variables(docker("run", "--rm", "--network=none", hostname, image, "env"))
    assert {name: value for name, value in ours.items() if name not in ADDED} == theirs
    assert ours.items() >= HOSTILE.items()


async def test_start_up_files_add_to_the_image_s_path_and_are_read_once(new_box):
    image = foreign_images.with_config(Env=["PATH=/opt/a/bin:/usr/bin:/bin"])
    box = await new_box(image, keep=True)
    for name in "ab":
        await box.write_file(f"/opt/{name}/bin/tool-{name}", f"#!/bin/sh\necho {name}", mode=0o755)
    await box.write_file("/etc/profile", "export PATH=/opt/b/bin:/usr/bin:/bin; echo read >> /reads")
    await box.stop()
    async with Sandbox.attach(box.ticket, restart=True) as again:
        assert (await again.run("tool-a; tool-b")).stdout == b"a\nb\n"
        assert (await again.run("cat /reads")).stdout == b"read\n"


async def test_the_image_s_health_check_is_not_run(new_box):
    box = await new_box(foreign_images.with_config(Healthcheck={"Test": ["CMD", "false"]}))
    assert docker("inspect", "--format={{json .State.Health}}", container(box)) == "null"


FOREIGN = "amd64" if os.uname().machine == "aarch64" else "arm64"


@pytest.mark.parametrize("architecture", ["s390x", pytest.param(FOREIGN, marks=pytest.mark.slow)])
async def test_an_image_for_another_processor_is_emulated_or_plainly_refused(
    own_labels, tmp_path, architecture
):
    image = f"farhand-test-foreign:{own_labels['farhand.test']}"
    (tmp_path / "tree/tmp").mkdir(parents=True)
    with closing(docker_py.from_env().api) as api:
        layers.load(api, image, [layers.pack(tmp_path / "tree")], architecture, {}, silent)
    try:
        if architecture == FOREIGN and any(Path("/proc/sys/fs/binfmt_misc").glob("qemu-*")):
            async with Sandbox.open(image) as box:
                assert box.environment.architecture != os.uname().machine
        else:
            with pytest.raises(ArchitectureError, match=f"is for {architecture}"):
                await Sandbox.create(image, labels=own_labels)
            assert not containers(own_labels)
    finally:
        docker("rmi", image)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["debian", "busybox", "musl", "non_root"])
async def test_the_rest_of_a_sandbox_s_life_on_other_images(new_box, kind, tmp_path):
    image, project = getattr(foreign_images, kind)(), tmp_path / "project"
    project.mkdir(0o700)
    env = {**HOSTILE, "LD_PRELOAD": ""}
    box = await new_box(image, env=env, mounts=[Mount(project, "/project")], keep=True)
    await box.run("mkdir /project/made")
    assert (project / "made").stat().st_uid == os.geteuid()
    await box.stop()
    async with Sandbox.attach(box.ticket, restart=True) as again:
        assert variables((await again.run(["env"])).stdout.decode()).items() >= env.items()
        await asyncio.to_thread(docker, "rm", "-f", container(box))
        with pytest.raises(SandboxLostError):
            await again.run("true")
