"""Saves a container's files as an image that has its base image's settings, and none of the sandbox's."""

import secrets
import tempfile
from collections.abc import Mapping
from http import HTTPStatus
from pathlib import Path
from typing import Any

import docker
import docker.errors
import docker.utils
import requests

from harness.home import cache_folder
from harness.images import layers
from harness.images.build import workspace_name
from harness.images.catalog import engine_architecture, find
from harness.images.progress import silent
from harness.sandbox.docker.config import image_variables
from harness.sandbox.docker.daemon import Daemon
from harness.sandbox.engine import NAME_PREFIX, hides_files


class DockerSnapshots:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    async def take(self, sandbox_id: str, name: str | None, labels: Mapping[str, str]) -> str | None:
        return await self._daemon.call_at_length(_take, NAME_PREFIX + sandbox_id, name, labels)

    async def image_id(self, image: str | None) -> str | None:
        def look_up(api: docker.APIClient) -> str | None:
            found = find(api, image or workspace_name(engine_architecture(api)))
            return found.id if found else None

        return await self._daemon.call(look_up)

    async def remove(self, name: str) -> bool:
        return await self._daemon.call(_remove, name)


def _remove(api: docker.APIClient, name: str) -> bool:
    try:
        api.remove_image(name)
    except docker.errors.APIError as error:
        if error.status_code in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
            return False
        raise
    return True


def _take(api: docker.APIClient, container: str, name: str | None, labels: Mapping[str, str]) -> str | None:
    try:
        record = api.inspect_container(container)
    except docker.errors.NotFound:
        return None
    if hides_files(record["HostConfig"].get("Runtime")):
        return None
    base = _inspect_image(api, record["Image"])
    settings = base["Config"] or {}
    image = _commit(api, container, _restored(record["Config"], settings, labels))
    committed = _inspect_image(api, image)
    settings = {**settings, "Labels": {**(settings.get("Labels") or {}), **labels}}
    if committed["Config"].get("Entrypoint") == record["Config"]["Entrypoint"]:
        # Podman commits the container's own settings, whatever it is told.
        api.remove_image(image)
        return _flatten(api, container, name, base["Architecture"], settings)
    # Beside an image's settings, Docker's own store records the container's, with the sandbox's variables.
    if set(record["Config"]["Env"] or ()) - set(settings.get("Env") or ()) and not _uses_containerd(api):
        try:
            image = layers.describe(api, committed["RootFS"]["Layers"], base["Architecture"], settings)
        finally:
            api.remove_image(committed["Id"], noprune=True)
    try:
        if name:
            api.tag(image, *docker.utils.parse_repository_tag(name), force=True)
    except docker.errors.APIError:
        api.remove_image(image)
        raise
    return name or image


def _uses_containerd(api: docker.APIClient) -> bool:
    return ["driver-type", "io.containerd.snapshotter.v1"] in (api.info().get("DriverStatus") or ())


def _inspect_image(api: docker.APIClient, image: str) -> dict[str, Any]:
    return dict(api.inspect_image(image))  # type: ignore[no-untyped-call]


def _flatten(
    api: docker.APIClient, container: str, name: str | None, architecture: str, settings: Mapping[str, Any]
) -> str:
    """A snapshot that shares no layer with its base."""
    name = name or f"farhand-snapshot:{secrets.token_hex(8)}"
    with tempfile.NamedTemporaryFile(dir=cache_folder()) as layer:
        layer.writelines(api.export(container))
        layer.flush()
        layers.load(api, name, [Path(layer.name)], architecture, settings, silent)
    return name


def _restored(
    container: Mapping[str, Any], base: Mapping[str, Any], labels: Mapping[str, str]
) -> dict[str, Any]:
    """A commit takes from the container whatever this leaves out, so each setting needs its own blank."""
    variables = image_variables(base)
    names = (entry.partition("=")[0] for entry in container["Env"] or ())
    return {
        # To Docker, a name with no "=" is a variable that is not set.
        "Env": [f"{name}={variables[name]}" if name in variables else name for name in names],
        "Labels": {**dict.fromkeys(container["Labels"], ""), **(base.get("Labels") or {}), **labels},
        "Entrypoint": base.get("Entrypoint") or [],
        "Cmd": base.get("Cmd") or [],
        "User": base.get("User") or "",
        "WorkingDir": base.get("WorkingDir") or "",
        "StopSignal": base.get("StopSignal") or "SIGTERM",
        "Healthcheck": base.get("Healthcheck"),
    }


def _commit(api: docker.APIClient, container: str, config: Mapping[str, Any]) -> str:
    # Not api.commit, which would give up on a large image after the client's timeout.
    response = api.post(
        f"{api.base_url}/v{api.api_version}/commit", params={"container": container}, json=config
    )
    try:
        response.raise_for_status()
    except requests.HTTPError as error:
        docker.errors.create_api_error_from_http_exception(error)
    return str(response.json()["Id"])
