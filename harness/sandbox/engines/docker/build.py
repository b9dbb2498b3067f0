"""Builds a Dockerfile for the engine that a sandbox will run on."""

import os
from typing import Any

from harness.errors import UsageError
from harness.images import build_dockerfile
from harness.sandbox.engine import find_engine
from harness.sandbox.engines.docker.engine import find_docker
from harness.sandbox.engines.kubernetes.engine import KubernetesEngine
from harness.sandbox.spec import SandboxSpec


async def with_built_image(
    spec: SandboxSpec, dockerfile: str | os.PathLike[str] | None = None, **options: Any
) -> SandboxSpec:
    """Build a Dockerfile, and return the spec with that image. `options` are those of `build_dockerfile`.

    Raises:
        UsageError: The spec's engine cannot build, or the file cannot be read.
        ImageError: The build failed.
    """
    if docker := find_docker(spec.engine, spec.engine_options):
        image = await docker.daemon.call_without_timeout(build_dockerfile, dockerfile, **options)
    elif isinstance(engine := find_engine(spec.engine, spec.engine_options), KubernetesEngine):
        image = await engine.build_image(spec, dockerfile=dockerfile, **options)
    else:
        what = dockerfile or "a Dockerfile"
        raise UsageError(f"The {spec.engine} engine cannot build {what}. Build it, and name the image.")
    return spec.model_copy(update={"image": image.name})
