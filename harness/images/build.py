"""Builds images from Farhand's definitions. Each is tagged with a hash of what went into it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.images import cache, layers
from harness.images.catalog import PACKAGES_LABEL, RUNTIME_LABEL, Image, engine_architecture, ensure
from harness.images.definition import (
    AGENT,
    PYTHON,
    RUNTIME,
    architecture_named,
    content_hash,
    recipe,
    workspace_definition,
)
from harness.images.progress import OnProgress, silent
from harness.images.registry import pull
from harness.images.runtime import parts, runtime_hash

if TYPE_CHECKING:
    from docker import APIClient

_COPY_ITSELF = f"""\
import os, shutil, sys
for folder in {(RUNTIME, AGENT)}:
    shutil.copytree(folder, os.path.join(sys.argv[1], os.path.basename(folder)), dirs_exist_ok=True)
"""


def resolve(api: APIClient, name: str | None, progress: OnProgress | None = None) -> Image:
    """The image for a sandbox: the default one, built on first use, or `name`, pulled if it is missing."""
    if name is None:
        return build_workspace(api, progress=progress)
    return pull(api, name, progress)


def build_workspace(
    api: APIClient,
    packages: Sequence[str] = (),
    *,
    architecture: str | None = None,
    progress: OnProgress | None = None,
) -> Image:
    """The default image, with more conda-forge `packages`, such as "nodejs" or "python=3.12"."""
    report = progress or silent
    target = architecture_named(architecture or engine_architecture(api))
    extras = sorted(set(packages))
    name = workspace_name(target.name, extras)

    def assemble(work: Path) -> Path:
        from harness.images import workspace_files

        return workspace_files.assemble(work, target, extras, report)

    def build() -> None:
        labels = {PACKAGES_LABEL: " ".join(extras)}
        config = {**workspace_definition().config, "Labels": labels}
        with cache.scratch(name) as work:
            layers.load(api, name, [assemble(work)], target.name, config, report)

    return ensure(api, name, build, report)


def workspace_name(architecture: str, extras: Sequence[str] = ()) -> str:
    digest = content_hash(workspace_definition(), recipe("workspace_files"), architecture, list(extras))
    return f"farhand-workspace:{digest}"


def runtime_image(api: APIClient, architecture: str | None = None, progress: OnProgress | None = None) -> str:
    """Names an image that holds only the runtime, and copies it into the folder given as its argument."""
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
    """Needs no engine, so a cluster's client can tell which pushed image matches this installation."""
    return f"farhand-runtime:{runtime_hash(architecture)}"
