"""Builds images from Dockerfiles: a user's own, and the one that bakes the runtime into an image."""

from __future__ import annotations

import io
import os
import re
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

from harness.errors import UsageError
from harness.images import cache
from harness.images.build import resolve, runtime_image
from harness.images.catalog import RUNTIME_LABEL, Image, ensure
from harness.images.definition import ROOT, content_hash
from harness.images.errors import ImageError, as_image_errors
from harness.images.progress import OnProgress, Progress, raise_on_error, silent
from harness.images.registry import tag
from harness.images.runtime import runtime_hash

if TYPE_CHECKING:
    from docker import APIClient

_STEP = re.compile(r"Step (\d+)/(\d+) : ")
_LINES_IN_AN_ERROR = 20
_SENT_AS = ".farhand.Dockerfile"  # The file may lie outside the context. `COPY . .` does not see this copy.
_BUILDKIT_ONLY = re.compile(r"^\s*(RUN|COPY|ADD)\s+(--(mount|chmod|link|network)|.*<<)", re.MULTILINE)


def build_dockerfile(
    api: APIClient,
    dockerfile: str | os.PathLike[str],
    *,
    context: str | os.PathLike[str] | None = None,
    arguments: Mapping[str, str] | None = None,
    target: str | None = None,
    network: bool = True,
    progress: OnProgress | None = None,
) -> Image:
    """Build a Dockerfile with Docker's classic builder, whose cache decides which steps run again.

    Args:
        api: A client of the Docker daemon.
        dockerfile: The file, or a directory that holds one named Dockerfile.
        context: The build context. By default the file's directory.
        arguments: Values for its ARG lines.
        target: The stage to stop at.
        network: Whether its steps have the engine's usual network.
        progress: Called from any thread as the work goes on.

    Returns:
        The image, tagged with the hash of the result.

    Raises:
        UsageError: The file or its context cannot be read.
        ImageError: The build failed.
    """
    report = progress or silent
    path = Path(dockerfile).absolute()
    path = path / "Dockerfile" if path.is_dir() else path
    folder = Path(context).absolute() if context else path.parent
    # A second build of the same file waits, and then finds every step cached.
    with cache.exclusive(str(path), report):
        try:
            text = path.read_text("utf-8-sig")
            archive = _pack_context(path, text, folder)
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"Cannot read {path} (as UTF-8) or its context {folder}: {error}") from error
        advice = "If it needs BuildKit, build it with `docker build` and use that image by name."
        with archive:
            built = _build(
                api,
                archive,
                str(path),
                advice if _BUILDKIT_ONLY.search(text) else "",
                report,
                custom_context=True,
                dockerfile=_SENT_AS,
                buildargs=dict(arguments or {}),
                target=target,
                network_mode=None if network else "none",
            )
    return resolve(api, tag(api, built, f"farhand-dockerfile:{built.removeprefix('sha256:')[:16]}"))


def bake(api: APIClient, image: str | None, progress: OnProgress | None = None) -> Image:
    """Build a copy of `image` (None: the default one) with the runtime inside, and nothing else changed.

    Raises:
        ImageError: The image could not be pulled, or the build failed.
    """
    report = progress or silent
    base = resolve(api, image, report)
    if base.has_runtime:
        return base
    runtime = runtime_hash(base.architecture)
    name = f"farhand-baked:{content_hash(base.id, runtime)}"

    def build() -> None:
        source = runtime_image(api, base.architecture, report)
        text = f"FROM {base.id}\nCOPY --from={source} {ROOT} {ROOT}\nLABEL {RUNTIME_LABEL}={runtime}\n"
        platform = f"linux/{base.architecture}"
        _build(api, io.BytesIO(text.encode()), name, "", report, tag=name, platform=platform)

    return ensure(api, name, build, report)


def _pack_context(dockerfile: Path, text: str, folder: Path) -> IO[bytes]:
    from docker.utils.build import tar

    if not folder.is_dir():
        raise NotADirectoryError("the context is not a folder")
    # docker-py would take a byte-order mark for part of the first pattern, and so send what that excludes.
    candidates = (dockerfile.with_name(f"{dockerfile.name}.dockerignore"), folder / ".dockerignore")
    ignored = next((path.read_text("utf-8-sig") for path in candidates if path.exists()), "")
    patterns = [line.strip() for line in ignored.splitlines() if line.strip() and not line.startswith("#")]
    return cast("IO[bytes]", tar(folder, exclude=patterns, dockerfile=(_SENT_AS, text)))


def _build(
    api: APIClient, source: IO[bytes], what: str, advice: str, progress: OnProgress, **options: Any
) -> str:
    """Returns the id of the image."""
    recent: deque[str] = deque(maxlen=_LINES_IN_AN_ERROR)
    image, done, total = "", 0, None
    try:
        with as_image_errors(f"build {what}", advice):
            for event in raise_on_error(
                api.build(fileobj=source, decode=True, rm=True, forcerm=True, **options)
            ):
                image = event.get("aux", {}).get("ID", image)
                for line in filter(str.strip, event.get("stream", "").splitlines()):
                    if step := _STEP.match(line):
                        done, total = int(step[1]) - 1, int(step[2])
                    recent.append(line[:500])
                    progress(Progress(f"Building {what}", done, total, line))
    except ImageError as error:
        raise ImageError("\n".join([str(error), *recent])) from error
    if not image:
        raise ImageError(f"The engine ended the build of {what} with no image. Try again.")
    return image
