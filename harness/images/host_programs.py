"""Finds a Docker plug-in on the host, or fetches it from conda-forge. Each also runs without `docker`."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache as once
from pathlib import Path

from harness.images import cache
from harness.images.definition import content_hash, runtime_definition
from harness.images.progress import OnProgress, silent

_PLUGIN_FOLDERS = (
    "/usr/local/lib/docker/cli-plugins",
    "/usr/local/libexec/docker/cli-plugins",
    "/usr/lib/docker/cli-plugins",
    "/usr/libexec/docker/cli-plugins",
)
_VERSION_SECONDS = 30


@dataclass(frozen=True, slots=True)
class HostProgram:
    """A statically linked program that answers `NAME version`, and that conda-forge has by the same name."""

    name: str
    oldest: tuple[int, int]
    """The oldest version that will do, if the host has one."""
    fetched: str
    """The version to fetch otherwise."""

    @property
    def product_name(self) -> str:
        """Its name in the cache."""
        return f"{self.name}-{content_hash(self.fetched, platform.system(), platform.machine())}"


BUILDX = HostProgram("docker-buildx", oldest=(0, 13), fetched="0.34.1")
COMPOSE = HostProgram("docker-compose", oldest=(2, 32), fetched="5.5.1")
HOST_PROGRAMS = (BUILDX, COMPOSE)


def find_or_fetch(program: HostProgram, progress: OnProgress = silent) -> Path:
    """Return the host's own copy of `program` if it is new enough, else one from conda-forge. It blocks.

    Raises:
        ImageError: It had to be fetched, and could not be.
    """
    for path in _installed(program.name):
        if _version(path) >= program.oldest:
            return path

    def fetch(work: Path) -> Path:
        from harness.images import conda

        conda.install(
            [f"{program.name}={program.fetched}"],
            work / "tree",
            subdir=conda.host_subdir(),
            glibc=runtime_definition().glibc,
            as_of=None,
            progress=progress,
        )
        return work / "tree"

    return cache.product(program.product_name, fetch, progress) / "bin" / program.name


def docker_config_folder() -> Path:
    """Where the `docker` command keeps the user's settings."""
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def _installed(name: str) -> Iterator[Path]:
    """Copies in the order in which `docker` looks for a plug-in, and then on PATH."""
    folders = (docker_config_folder() / "cli-plugins", *_PLUGIN_FOLDERS, *os.get_exec_path())
    for folder in map(str, folders):
        # A relative one could lead into the project.
        if os.path.isabs(folder) and (path := shutil.which(name, path=folder)):
            yield Path(path)


@once
def _version(path: Path) -> tuple[int, int]:
    """(0, 0) for a program that does not run, and for Compose 1, a Python script that is slow to ask."""
    try:
        with path.open("rb") as file:
            if re.match(rb"#!.*python", file.readline(200)):
                return 0, 0
        said = subprocess.run(
            [path, "version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_VERSION_SECONDS
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return 0, 0
    match = re.search(rb"(\d+)\.(\d+)\.\d", said)
    return (int(match[1]), int(match[2])) if match else (0, 0)
