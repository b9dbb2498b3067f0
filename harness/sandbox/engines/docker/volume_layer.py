"""Packs the contents of a container's `VOLUME`s as an image layer, since a commit leaves them out.

Docker fills a new container's volumes from its image, so the files come back in a sandbox of the snapshot.
"""

import copy
import posixpath
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

import docker
import docker.utils
import urllib3.exceptions

from harness import images
from harness.sandbox.engines.docker.client import raise_for_status
from harness.sandbox.engines.docker.volumes import GENERATED_NAME
from harness.sandbox.errors import EngineError

_GO_MODE_SYMLINK = 1 << 27
_OPAQUE = ".wh..wh..opq"
"""In a layer, a file of this name hides all that lower layers have in its folder. So deletions are kept."""


def own_volumes(record: Mapping[str, Any], image_settings: Mapping[str, Any]) -> list[str]:
    """Where a container has a volume because its image asks for one, and not because the user mounted one."""
    declared = {_absolute(path) for path in image_settings.get("Volumes") or ()}
    unnamed = (mount for mount in record["Mounts"] if GENERATED_NAME.fullmatch(mount.get("Name") or ""))
    return sorted(declared & {_absolute(mount["Destination"]) for mount in unnamed})


def write_layer(
    api: docker.APIClient, record: Mapping[str, Any], volumes: Sequence[str], layer: Path
) -> None:
    """Write a layer that replaces each of these folders with the container's, less other mounts in it."""
    try:
        _write_layer(_Container(api, record["Id"]), record, volumes, layer)
    except (tarfile.TarError, urllib3.exceptions.HTTPError, OSError) as error:
        raise EngineError(f"The sandbox's volumes could not be saved for a snapshot: {error}") from error


def _write_layer(
    container: "_Container", record: Mapping[str, Any], volumes: Sequence[str], layer: Path
) -> None:
    destinations = {_absolute(mount["Destination"]) for mount in record["Mounts"]}
    mounts = {
        path: container.resolve(path) for path in destinations if not path.startswith(f"{images.ROOT}/")
    }
    names: set[str] = set()
    with tarfile.open(layer, "w") as archive:
        for root, destination in sorted((mounts[path], PurePosixPath(path)) for path in volumes):
            inner = tuple(f"{path}/" for path in mounts.values() if root in path.parents)
            for entry, content in _entries(container, root, destination):
                # Volumes share parents, and engines refuse a layer that has a name twice.
                if entry.name not in names and not f"/{entry.name}/".startswith(inner):
                    archive.addfile(entry, content)
                    names.add(entry.name)


def _entries(
    container: "_Container", root: PurePosixPath, destination: PurePosixPath
) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """The layer's entries for one volume, each with its content. `root` is where `destination` leads."""
    # Left out, a parent would be made for root, and hide the owner and mode of the real one.
    for parent in reversed(root.parents[:-1]):
        entry, _ = container.describe(parent)
        yield _moved(entry, entry.name, parent), None
    # Podman knows a volume only by its destination. Docker would give a link there as a link.
    with container.archive(root if container.describe(destination)[1] else destination) as (source, _):
        entries = iter(source)
        top = next(entries)
        yield _moved(top, top.name, root), None
        yield tarfile.TarInfo(f"{root}/{_OPAQUE}".lstrip("/")), None
        for entry in entries:
            yield _moved(entry, top.name, root), source.extractfile(entry) if entry.isfile() else None


class _Container:
    """Reads a container's files through the engine, whether it runs or not."""

    def __init__(self, api: docker.APIClient, container_id: str) -> None:
        self._api = api
        self._url = f"{api.base_url}/v{api.api_version}/containers/{container_id}/archive"
        self._described: dict[PurePosixPath, tuple[tarfile.TarInfo, str]] = {}

    @contextmanager
    def archive(self, path: PurePosixPath) -> Iterator[tuple[tarfile.TarFile, str]]:
        """A stream of a path's own entry and all under it; and its target, if it is a link."""
        plain = {"Accept-Encoding": "identity"}
        with self._api.get(self._url, params={"path": str(path)}, headers=plain, stream=True) as response:
            raise_for_status(response)
            status = docker.utils.decode_json_header(response.headers["X-Docker-Container-Path-Stat"])
            with tarfile.open(fileobj=response.raw, mode="r|") as source:
                yield source, status["linkTarget"] if status["mode"] & _GO_MODE_SYMLINK else ""

    def describe(self, path: PurePosixPath) -> tuple[tarfile.TarInfo, str]:
        """A path's own entry; and its target, if it is a link."""
        if path not in self._described:
            with self.archive(path) as (source, target):
                self._described[path] = next(iter(source)), target
        return self._described[path]

    def resolve(self, path: str) -> PurePosixPath:
        """The path with no links in it. A mount follows them, as /var/run to /run, and a layer must not."""
        real = PurePosixPath("/")
        for name in PurePosixPath(path).parts[1:]:
            real = PurePosixPath(self.describe(real / name)[1] or real / name)
        return real


def _moved(entry: tarfile.TarInfo, top: str, path: PurePosixPath) -> tarfile.TarInfo:
    """An entry with its name in the layer. In its archive, `path` has the name `top`."""

    def rename(name: str) -> str:
        return f"{path}/{name.removeprefix(top).lstrip('/')}".strip("/")

    moved = copy.copy(entry)
    moved.name = rename(entry.name)
    if entry.islnk():
        moved.linkname = rename(entry.linkname)
    moved.pax_headers = {
        key: value for key, value in entry.pax_headers.items() if key not in ("path", "linkpath")
    }
    return moved


def _absolute(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))
