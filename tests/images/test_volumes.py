import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from harness import images
from harness.images import cache
from harness.images.catalog import engine_architecture
from harness.images.progress import silent
from harness.images.runtime import agent_part, parts
from harness.images.volumes import EMPTY_IMAGE, volumes_of
from tests import foreign_images
from tests.images.containers import run
from tests.images.parts import new_part


@pytest.fixture
def part(api, tmp_path):
    part = new_part(tmp_path)
    yield part
    images.remove_leftovers(api, leftovers_of(api, part))
    assert volume_names(api, part) == []


def volume_names(api, part):
    return sorted(volume["Name"] for volume in api.volumes(filters={"name": part.name})["Volumes"] or [])


def leftovers_of(api, part, older_than=timedelta(0)):
    """Only this test's own: other tests use the same engine."""
    holders = {
        container["Id"]
        for name in volume_names(api, part)
        for container in api.containers(all=True, filters={"volume": name})
    }
    found = images.find_leftovers(api, older_than)
    return [leftover for leftover in found if part.name in leftover.name or leftover.name in holders]


def assert_filled(api, volumes, source):
    argv = ["cat", "/.farhand/agent/sandbox_agent/__init__.py"]
    expected = (source / "__init__.py").read_text().strip()
    assert run(api, foreign_images.busybox(), argv, volumes=volumes) == expected


def test_the_name_follows_the_source_and_nothing_else(tmp_path):
    first = new_part(tmp_path)
    (tmp_path / "__init__.py").touch()
    (tmp_path / "notes.txt").write_text("not code")
    assert agent_part(tmp_path).name == first.name
    (tmp_path / "__init__.py").rename(tmp_path / "other.py")
    assert agent_part(tmp_path).name != first.name


def test_many_callers_share_one_volume(api, part, tmp_path):
    with ThreadPoolExecutor(6) as threads:
        results = list(threads.map(lambda _: volumes_of(api, [part], silent), range(6)))
    [name] = results[0]
    assert results == [results[0]] * 6
    assert volume_names(api, part) == [name, f"{name}.ready"]
    assert_filled(api, results[0], tmp_path)


@pytest.mark.parametrize("task", ["Compiling bytecode", "Installing the runtime"])
def test_what_a_killed_builder_leaves_is_never_used(api, part, tmp_path, task):
    script = f"""
import os, pathlib, signal, docker
from harness.images.runtime import agent_part
from harness.images.volumes import volumes_of
def die(progress):
    if progress.task == {task!r}:
        os.kill(os.getpid(), signal.SIGKILL)
volumes_of(docker.from_env().api, [agent_part(pathlib.Path({str(tmp_path)!r}))], die)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    abandoned = volume_names(api, part)
    volumes = volumes_of(api, [part], silent)
    assert not volumes.keys() & abandoned
    assert_filled(api, volumes, tmp_path)


def test_an_interrupted_builder_leaves_nothing_on_the_engine(api, part):
    def interrupt(progress):
        if progress.task == "Installing the runtime":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        volumes_of(api, [part], interrupt)
    assert volume_names(api, part) == []


def test_a_removed_volume_that_came_back_empty_is_not_trusted(api, part, tmp_path):
    [name] = volumes_of(api, [part], silent)
    api.remove_volume(name)
    api.create_volume(name)  # As the engine does when a container names a missing volume.
    assert_filled(api, volumes_of(api, [part], silent), tmp_path)


def test_pruning_spares_what_is_young_current_or_in_use(api, part):
    [name] = volumes_of(api, [part], silent)
    assert leftovers_of(api, part, timedelta(hours=1)) == []

    architecture = engine_architecture(api)
    current = {*images.runtime_volumes(api, architecture), images.resolve(api, None).name}
    current |= {str(each.layer(silent)) for each in parts(architecture)}
    assert not current & {leftover.name for leftover in images.find_leftovers(api, timedelta(0))}

    mounts = api.create_host_config(binds=[f"{name}:/in-use"])
    container = api.create_container(EMPTY_IMAGE, ["none"], host_config=mounts)["Id"]
    try:
        removed = images.remove_leftovers(api, leftovers_of(api, part))
        assert [leftover.kind for leftover in removed] == ["file"]
        assert not (cache.folder("products") / f"{part.name}.tar").exists()
        assert volume_names(api, part) == [name, f"{name}.ready"]
    finally:
        api.remove_container(container)
    assert images.remove_leftovers(api, leftovers_of(api, part)) == [images.Leftover("volume", name)]
