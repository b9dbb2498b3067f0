"""Gets the image of a service where nodes can pull it. A cluster builds nothing, so this machine does."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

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
    architecture, registry = options.architecture, options.build_registry
    if not (build := service.build):
        name = service.spec.image or options.default_image()
        return images.Image(name, "", architecture, await image_config(name, architecture))
    if not registry:
        raise refusal([f"services.{service.spec.service}.build: {NO_BUILDS}"])

    def build_and_push(api: Client) -> images.Image:
        image = images.build_dockerfile(
            api, **dict(build), platform=f"linux/{architecture}", progress=progress
        )
        return replace(
            image, name=images.push(api, image.name, f"{registry.rstrip('/')}/{image.name}", progress)
        )

    return await Daemon.find().call_without_timeout(build_and_push)
