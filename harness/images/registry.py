"""Moves images between the engine and a registry, with the credentials of `docker login`."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from harness.errors import UsageError, advice
from harness.images.catalog import Image, ensure, find, own_kind
from harness.images.errors import ImageError, as_image_errors
from harness.images.progress import OnProgress, Progress, raise_on_error, silent
from harness.images.transfers import for_transfers

if TYPE_CHECKING:
    from docker import APIClient

# The engine judges the finer points. This keeps a name from changing the URL or Dockerfile that it goes into.
_NAME = re.compile(r"(?!.*\.\.)[A-Za-z0-9\[][\w.:/@\[\]-]{0,511}", re.ASCII)


def valid_name(name: str) -> str:
    """Return an image's name unchanged. Raises UsageError if it is malformed."""
    if not _NAME.fullmatch(name):
        raise UsageError(f"{name!r} is not the name of an image. Names look like my-project:dev.")
    return name


def pull(
    api: APIClient,
    name: str,
    progress: OnProgress | None = None,
    *,
    architecture: str | None = None,
    always: bool = False,
) -> Image:
    """Return the image `name`, fetched from its registry only if the engine lacks it.

    With an `architecture`, such as "arm64", an image for another one counts as lacking. With `always`,
    the registry is asked in any case.

    Raises:
        ImageError: It could not be pulled, or not for that architecture.
    """
    report = progress or silent
    platform = f"linux/{architecture}" if architecture else None

    def fetch() -> None:
        # Such a name is no registry's to answer for.
        if own_kind(name) or name.startswith("sha256:"):
            build = advice("image-build", "harness.images.build_workspace")
            raise ImageError(f"The image {name} is not on this engine. Make it with {build}.")
        remedy = "Check its name, build it, or run `docker login` if it is private."
        with as_image_errors(f"find the image {name} here, or pull it", remedy):
            report(Progress(f"Pulling {name}"))
            events = for_transfers(api).pull(name, stream=True, decode=True, platform=platform)
            _follow(events, f"Pulling {name}", "Downloading", report)

    found = find(api, valid_name(name))
    if found and not always and architecture in (None, found.architecture):
        return found
    if found and not own_kind(name):
        fetch()
    image = ensure(api, name, fetch, report)
    if architecture not in (None, image.architecture):
        raise ImageError(f"The image {name} is for {image.architecture}, not {architecture}.")
    return image


def tag(api: APIClient, image: str, name: str) -> str:
    """Gives `image` another name, and returns that in full."""
    from docker.utils import parse_repository_tag

    repository, version = parse_repository_tag(valid_name(name))
    with as_image_errors(f"name the image {name}"):
        api.tag(valid_name(image), repository, version or "latest")
    return f"{repository}:{version or 'latest'}"


def push(api: APIClient, image: str, repository: str, progress: OnProgress | None = None) -> str:
    """Uploads `image`, and returns the name to pull it by. It keeps its tag unless `repository` has one."""
    from docker.utils import parse_repository_tag

    if find(api, valid_name(image)) is None:
        raise ImageError(f"The image {image} is not on this engine, so it cannot be pushed.")
    version = parse_repository_tag(repository)[1] or parse_repository_tag(image)[1] or "latest"
    name = tag(api, image, f"{parse_repository_tag(repository)[0]}:{version}")
    with as_image_errors(f"push {name}", "Check the registry's address, and run `docker login` for it."):
        events = for_transfers(api).push(name, stream=True, decode=True)
        _follow(events, f"Pushing {name}", "Pushing", progress or silent)
    return name


def _follow(events: Iterable[Mapping[str, Any]], task: str, status: str, progress: OnProgress) -> None:
    """Adds up the bytes of the layers, which move side by side. The total grows as more of them start."""
    done: dict[str, int] = {}
    sizes: dict[str, int] = {}
    for event in raise_on_error(events):
        layer, detail = event.get("id", ""), event.get("progressDetail") or {}
        if event.get("status") == status and detail.get("total"):
            sizes[layer] = detail["total"]
            done[layer] = min(detail.get("current", 0), sizes[layer])
        elif layer in sizes and event.get("status") in ("Download complete", "Pushed"):
            done[layer] = sizes[layer]
        else:
            continue
        progress(Progress(task, sum(done.values()), sum(sizes.values())))
