"""Finds and removes what other versions of Farhand, and builds that were killed, left behind."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from harness.images import cache, toolchain
from harness.images.build import workspace_name
from harness.images.catalog import PACKAGES_LABEL, RUNTIME_LABEL, own_kind
from harness.images.definition import ARCHITECTURES
from harness.images.errors import as_image_errors
from harness.images.host_programs import HOST_PROGRAMS
from harness.images.layers import LABEL
from harness.images.progress import silent
from harness.images.runtime import parts, runtime_hash
from harness.images.volumes import HOLDER, SEAL, VOLUME_PREFIXES, sealed_volumes

if TYPE_CHECKING:
    from docker import APIClient

GRACE = timedelta(days=1)
"""A younger build may belong to another installation that is still at work on the same engine."""


@dataclass(frozen=True, slots=True)
class Leftover:
    """A container, volume, image or cached file that is no longer needed."""

    kind: Literal["container", "volume", "image", "file"]
    name: str


def prune(api: APIClient, older_than: timedelta = GRACE) -> list[Leftover]:
    """Removes outdated builds that no container uses, and returns them.

    Images made from a package list or a Dockerfile were asked for by name, and are kept. What a setup
    command left is a cache, which the next session that wants it fills again.
    """
    return remove_leftovers(api, find_leftovers(api, older_than))


def find_leftovers(api: APIClient, older_than: timedelta = GRACE) -> list[Leftover]:
    """What `prune` would try to remove, in an order that frees each before its turn."""
    limit = (datetime.now(UTC) - older_than).timestamp()
    with as_image_errors("list outdated builds"):
        return [*_holders(api, limit), *_volumes(api, limit), *_images(api, limit), *_files(limit)]


def remove_leftovers(api: APIClient, leftovers: Sequence[Leftover]) -> list[Leftover]:
    """Nothing is forced: the engine refuses whatever a container, even a stopped one, still uses."""
    from docker.errors import APIError, NotFound

    removed = []
    for leftover in leftovers:
        with suppress(APIError):
            match leftover.kind:
                case "container":
                    api.remove_container(leftover.name)
                case "volume":
                    api.remove_volume(leftover.name)
                    with suppress(NotFound):
                        api.remove_volume(leftover.name + SEAL)
                case "image":
                    api.remove_image(leftover.name)
                case "file":
                    _remove_file(Path(leftover.name))
            removed.append(leftover)
    return removed


def _current_parts() -> set[str]:
    return {part.name for architecture in ARCHITECTURES for part in parts(architecture.name)}


def _holders(api: APIClient, limit: float) -> Iterator[Leftover]:
    for container in api.containers(all=True, filters={"label": f"{LABEL}={HOLDER}"}):
        if container["Created"] <= limit:
            yield Leftover("container", container["Id"])


def _volumes(api: APIClient, limit: float) -> Iterator[Leftover]:
    listing = api.volumes(filters={"name": list(VOLUME_PREFIXES)})["Volumes"] or []
    names = {volume["Name"] for volume in listing}
    current = _current_parts()
    wanted = {name for name, part in sealed_volumes(listing).items() if part in current}
    for volume in listing:
        name = volume["Name"]
        goes_with_its_volume = name.endswith(SEAL) and name.removesuffix(SEAL) in names
        if name in wanted or goes_with_its_volume or not name.startswith(VOLUME_PREFIXES):
            continue
        if datetime.fromisoformat(volume["CreatedAt"]).timestamp() <= limit:
            yield Leftover("volume", name)


def _images(api: APIClient, limit: float) -> Iterator[Leftover]:
    runtimes = {runtime_hash(architecture.name) for architecture in ARCHITECTURES}
    defaults = {workspace_name(architecture.name) for architecture in ARCHITECTURES}
    for image in api.images():
        labels = image["Labels"] or {}
        for name in image["RepoTags"] or []:
            match own_kind(name):
                case "runtime" | "baked":
                    outdated = labels.get(RUNTIME_LABEL) not in runtimes
                case "workspace":
                    outdated = not labels.get(PACKAGES_LABEL) and name not in defaults
                case "setup" | "building":
                    outdated = True
                case _:
                    outdated = False
            if outdated and image["Created"] <= limit:
                yield Leftover("image", name)


def _files(limit: float) -> Iterator[Leftover]:
    current = {toolchain.product_name(), *(f"{name}.tar" for name in _current_parts())}
    current |= {program.product_name for program in HOST_PROGRAMS}
    products = (path for path in cache.folder("products").iterdir() if path.name not in current)
    for path in [*products, *cache.folder("scratch").iterdir()]:
        with suppress(FileNotFoundError):  # Its build has just ended.
            if path.stat().st_mtime <= limit:
                yield Leftover("file", str(path))


def _remove_file(path: Path) -> None:
    # Moved to scratch first, so that half a product never keeps its name.
    with cache.exclusive(path.name, silent), cache.scratch(path.name) as trash:
        if path.exists() and path != trash:
            shutil.move(path, trash)
