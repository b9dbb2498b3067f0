"""Builds a Dockerfile on the engine that a sandbox will run on."""

import os
from typing import Any

from harness.errors import UsageError
from harness.images import build_dockerfile
from harness.sandbox.engines.docker.engine import find_docker
from harness.sandbox.spec import SandboxSpec


async def with_built_image(
    spec: SandboxSpec, dockerfile: str | os.PathLike[str] | None = None, **options: Any
) -> SandboxSpec:
    """Build a Dockerfile, and return the spec with that image. `options` are those of `build_dockerfile`.

    Raises:
        UsageError: The spec's engine is not Docker, or the file cannot be read.
        ImageError: The build failed.
    """
    if not (engine := find_docker(spec.engine, spec.engine_options)):
        what = dockerfile or "a Dockerfile"
        raise UsageError(f"The {spec.engine} engine cannot build {what}. Build it, and name the image.")
    image = await engine.daemon.call_without_timeout(build_dockerfile, dockerfile, **options)
    return spec.model_copy(update={"image": image.name})
