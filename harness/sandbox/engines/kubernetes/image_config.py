"""Finds an image's entrypoint, command and health check, which a cluster does not tell its clients.

It asks the image's registry, with the credentials of `docker login`, and then this machine's Docker.
"""

import asyncio
import time
from functools import lru_cache
from typing import Any
from urllib.request import parse_http_list, parse_keqv_list

import requests
from docker import auth
from docker.errors import DockerException
from docker.utils import parse_repository_tag

from harness.concurrency import in_thread
from harness.errors import HarnessError
from harness.images import ImageError
from harness.images.catalog import find, own_kind
from harness.images.registry import valid_name
from harness.sandbox.engines.docker.daemon import Daemon
from harness.sandbox.engines.kubernetes.shared_resources import SharedResources
from harness.text import one_line
from sandbox_agent.shared.tasks import stop

_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_TIMEOUT_SECONDS = 15
_FRESH_SECONDS = 60
"""How long an answer is reused. Registries ration requests, and a batch starts one image many times."""
_lookups: SharedResources[asyncio.Task[dict[str, Any]]] = SharedResources(lambda task: stop([task]))


async def image_config(name: str, architecture: str) -> dict[str, Any]:
    """Return an image's OCI configuration. Raises ImageError if neither source has it."""
    key = (valid_name(name), architecture)
    async with _lookups.use(key, lambda: asyncio.create_task(_look_up(*key))) as lookup:
        return await asyncio.shield(lookup)


async def _look_up(name: str, architecture: str) -> dict[str, Any]:
    reason = "no registry has it"
    if not own_kind(name):
        try:
            return await in_thread(_from_registry, name, architecture, time.monotonic() // _FRESH_SECONDS)
        except (OSError, ValueError, LookupError, TypeError, DockerException) as error:
            reason = one_line(str(error))
    try:
        if image := await Daemon.find().call(find, name):
            return dict(image.config)
    except HarnessError:
        pass  # A host of a cluster need not have Docker.
    raise ImageError(
        f"Cannot read the entrypoint and health check of {name} ({reason}). Check its name, and run "
        "`docker login` or `docker pull` for it here. Or give both in the container's settings."
    )


@lru_cache(256)
def _from_registry(name: str, architecture: str, period: float) -> dict[str, Any]:
    repository, reference = parse_repository_tag(name)
    registry, path = auth.resolve_repository_name(parse_repository_tag(repository)[0])
    host = registry
    if registry == auth.INDEX_NAME:
        host, path = "registry-1.docker.io", path if "/" in path else f"library/{path}"
    scheme = "http" if host.partition(":")[0] in ("localhost", "127.0.0.1") else "https"
    with requests.Session() as session:
        session.headers["Accept"] = ", ".join(_MANIFEST_TYPES)

        def get(part: str) -> Any:
            url = f"{scheme}://{host}/v2/{path}/{part}"
            if (answer := session.get(url, timeout=_TIMEOUT_SECONDS)).status_code == 401:
                _log_in(session, answer.headers.get("WWW-Authenticate", ""), registry, path)
                answer = session.get(url, timeout=_TIMEOUT_SECONDS)
            answer.raise_for_status()
            return answer.json()

        manifest = get(f"manifests/{reference or 'latest'}")
        if "manifests" in manifest:
            manifest = get(f"manifests/{_choose(manifest['manifests'], architecture)}")
        return dict(get(f"blobs/{manifest['config']['digest']}").get("config") or {})


def _choose(manifests: list[dict[str, Any]], architecture: str) -> str:
    for manifest in manifests:
        platform = manifest.get("platform") or {}
        if (platform.get("os"), platform.get("architecture")) == ("linux", architecture):
            return str(manifest["digest"])
    raise LookupError(f"it has no build for {architecture}")


def _log_in(session: requests.Session, challenge: str, registry: str, path: str) -> None:
    """Answer a registry's challenge: with a password, or with a token from the service that it names."""
    entry = auth.load_config().resolve_authconfig(registry) or {}
    stored = {key.lower(): value for key, value in entry.items()}
    password = (stored["username"], stored["password"]) if stored.get("password") else None
    scheme, _, rest = challenge.partition(" ")
    if scheme.lower() != "bearer":
        session.auth = password
        return
    fields = parse_keqv_list(parse_http_list(rest))
    query = {"service": fields.get("service"), "scope": f"repository:{path}:pull"}
    answer = requests.get(fields["realm"], query, auth=password, timeout=_TIMEOUT_SECONDS)
    answer.raise_for_status()
    session.headers["Authorization"] = f"Bearer {answer.json().get('token') or answer.json()['access_token']}"
