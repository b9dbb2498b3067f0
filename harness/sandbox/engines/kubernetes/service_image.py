"""Gets the image of a service where nodes can pull it. A cluster builds nothing, so this machine does."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from harness import images
from harness.sandbox.engine import OnProgress
from harness.sandbox.engines.docker.daemon import Daemon
from harness.sandbox.engines.kubernetes.image_config import image_config
from harness.sandbox.engines.kubernetes.options import KubernetesOptions
from harness.sandbox.engines.kubernetes.service_keys import NO_BUILDS, refusal
from harness.sandbox.groups.description import Service

if TYPE_CHECKING:
    from harness.sandbox.engines.docker.client import Client


async def service_image(
    service: Service, options: KubernetesOptions, progress: OnProgress | None
) -> images.Image:
    """Build and push a service's image, or else look it up. A build is named for its content.

    Raises:
        ComposeError: It has to be built, and there is no `build_registry`.
        ImageError: The build, the push or the look-up failed.
    """
    if not service.build:
        name = service.spec.image or options.default_image()
        return images.Image(name, "", options.architecture, await image_config(name, options.architecture))
    if not options.build_registry:
        raise refusal([f"services.{service.spec.service}.build: {NO_BUILDS}"])
    return await build_and_push(
        options.build_registry, options.architecture, **dict(service.build), progress=progress
    )


async def build_and_push(registry: str, architecture: str, **request: Any) -> images.Image:
    """Build with this machine's Docker, push, and return the image. `request` is for `build_dockerfile`."""

    def work(api: Client) -> images.Image:
        request["platform"] = f"linux/{architecture}"
        image = images.build_dockerfile(api, **request)
        repository = f"{registry.rstrip('/')}/{image.name}"
        return replace(image, name=images.push(api, image.name, repository, request.get("progress")))

    return await Daemon.find().call_without_timeout(work)
