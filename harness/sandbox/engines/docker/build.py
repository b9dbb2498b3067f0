"""Builds a Dockerfile on the engine that a sandbox will run on."""

import os
from collections.abc import Mapping

from harness.errors import UsageError
from harness.images import build_dockerfile
from harness.sandbox.engines.docker.engine import find_docker
from harness.sandbox.spec import SandboxSpec


async def with_built_image(
    spec: SandboxSpec,
    dockerfile: str | os.PathLike[str],
    *,
    context: str | os.PathLike[str] | None = None,
    arguments: Mapping[str, str] | None = None,
) -> SandboxSpec:
    """Build a Dockerfile, and return the spec with that image. `context` defaults to the file's directory.

    Raises:
        UsageError: The spec's engine is not Docker, or the file cannot be read.
        ImageError: The build failed.
    """
    if not (engine := find_docker(spec.engine, spec.engine_options)):
        raise UsageError(f"The {spec.engine} engine cannot build {dockerfile}. Build it, and name the image.")
    daemon = engine.daemon
    image = await daemon.call_without_timeout(
        build_dockerfile, dockerfile, context=context, arguments=arguments
    )
    return spec.model_copy(update={"image": image.name})
