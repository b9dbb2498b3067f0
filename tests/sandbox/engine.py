"""Docker as its own command line sees it, to check what the library says."""

import json
import subprocess

import anyio


def docker(*arguments, check=True, **options):
    done = subprocess.run(["docker", *arguments], capture_output=True, text=True, **options)
    assert not (check and done.returncode), done.stderr
    return done.stdout.strip()


def container(box):
    return f"farhand-{box.id}"


def inspect(name):
    return json.loads(docker("inspect", name))[0]


def containers(labels):
    return docker("ps", "-aq", *(f"--filter=label={name}={value}" for name, value in labels.items())).split()


async def until(condition, seconds=60):
    """For what gives no event: a container's end, or another process's."""
    with anyio.fail_after(seconds):
        while not await anyio.to_thread.run_sync(condition):
            await anyio.sleep(0.05)


async def wait_for_file(box, path):
    assert (await box.run(f"until [ -s {path} ]; do sleep 0.01; done", timeout=60)).exit_code == 0
    return (await box.read_file(path)).decode().strip()
