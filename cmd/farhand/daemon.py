"""The Docker daemon that the options name, for commands that deal in images."""

from typing import TYPE_CHECKING

from farhand.options.groups import EngineOptions

if TYPE_CHECKING:
    from harness.sandbox.engines.docker.daemon import Daemon


def daemon(options: EngineOptions) -> "Daemon":
    """Images are built with Docker even where sandboxes run on another engine."""
    from harness.sandbox.engines.docker.engine import DockerEngine

    is_docker = options.engine == "docker"
    return DockerEngine(
        options.for_engine() if is_docker else options.engine_options.get("docker", {})
    ).daemon
