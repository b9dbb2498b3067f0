"""Builds the default image and the runtime's image. Each is tagged with a hash of what went into it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from harness.images import cache, layers
from harness.images.catalog import (
    PACKAGES_LABEL,
    RUNTIME_LABEL,
    Image,
    engine_architecture,
    ensure,
    temporary_name,
)
from harness.images.definition import (
    AGENT,
    PYTHON,
    RUNTIME,
    architecture_named,
    content_hash,
    recipe,
    workspace_definition,
)
from harness.images.progress import OnProgress, Progress, silent
from harness.images.registry import pull
from harness.images.runtime import parts, runtime_hash

if TYPE_CHECKING:
    from docker import APIClient

_COPY_ITSELF = f"""\
import os, shutil, sys
for folder in {(RUNTIME, AGENT)}:
    shutil.copytree(folder, os.path.join(sys.argv[1], os.path.basename(folder)), dirs_exist_ok=True)
"""


def resolve(
    api: APIClient, name: str | None, progress: OnProgress | None = None, *, architecture: str | None = None
) -> Image:
    """Return the image `name`, pulled if it is missing. For None, the default image, built on first use.

    With an `architecture`, such as "arm64", only an image for that one will do.

    Raises:
        ImageError: It could not be pulled or built.
    """
    if name is None:
        return build_workspace(api, architecture=architecture, progress=progress)
    return pull(api, name, progress, architecture=architecture)


def build_workspace(
    api: APIClient,
    packages: Sequence[str] = (),
    *,
    architecture: str | None = None,
    progress: OnProgress | None = None,
) -> Image:
    """Build the default image, unless the engine has it already.

    Args:
        api: A client of the Docker daemon.
        packages: More conda-forge packages, such as "nodejs" or "python=3.12".
        architecture: "amd64" or "arm64". By default the engine's.
        progress: Called from any thread as the work goes on.

    Raises:
        ImageError: The packages could not be fetched, or the engine refused the image.
    """
    report = progress or silent
    target = architecture_named(architecture or engine_architecture(api))
    extras = sorted(set(packages))
    name = workspace_name(target.name, extras)

    def build() -> None:
        from harness.images import activation, workspace_files

        definition = workspace_definition()
        config = {**definition.config, "Labels": {PACKAGES_LABEL: " ".join(extras)}}
        with cache.scratch(name) as work, temporary_name(api) as unfinished:
            layer, has_scripts = workspace_files.assemble(work, target, extras, report)
            layers.load(api, unfinished if has_scripts else name, [layer], target.name, config, report)
            if has_scripts:
                report(Progress("Running the packages' scripts"))
                activation.activate(api, pull(api, unfinished), definition.activation, name)

    return ensure(api, name, build, report)


def workspace_name(architecture: str, extras: Sequence[str] = ()) -> str:
    """The name of the default image with these extra packages."""
    digest = content_hash(workspace_definition(), recipe("workspace_files"), architecture, list(extras))
    return f"farhand-workspace:{digest}"


def runtime_image(api: APIClient, architecture: str | None = None, progress: OnProgress | None = None) -> str:
    """Build an image that holds only the runtime, unless the engine has it, and return its name.

    When run, it copies the runtime into the directory given as its argument, as an init container needs.
    """
    report = progress or silent
    target = architecture_named(architecture or engine_architecture(api)).name
    name = runtime_name(target)
    config = {
        "Entrypoint": [*PYTHON, "-c", _COPY_ITSELF],
        "Labels": {RUNTIME_LABEL: runtime_hash(target)},
    }

    def build() -> None:
        layers.load(api, name, [part.layer(report) for part in parts(target)], target, config, report)

    return ensure(api, name, build, report).name


def runtime_name(architecture: str) -> str:
    """The name of the runtime's image for this installation of Farhand. It needs no engine."""
    return f"farhand-runtime:{runtime_hash(architecture)}"
