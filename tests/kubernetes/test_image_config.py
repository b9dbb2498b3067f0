"""Reading an image's configuration from a registry. This one is a stub on loopback that wants a login."""

import base64
import json
from contextlib import closing

import docker
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.images import ImageError
from harness.sandbox.engines.kubernetes.image_config import image_config
from tests import foreign_images

LOGIN = base64.b64encode(b"ann:pw").decode()
PLATFORMS = [
    {"digest": name, "platform": {"os": "linux", "architecture": name}} for name in ("amd64", "arm64")
]
CONTENT = {
    "manifests/1": {"manifests": PLATFORMS},
    "manifests/arm64": {"config": {"digest": "settings"}},
    "blobs/settings": {"config": {"Entrypoint": ["serve"]}},
}


@pytest.mark.parametrize("scheme", ["Bearer", "Basic"])
async def test_registry_is_asked_for_one_architecture_with_the_stored_login(tmp_path, monkeypatch, scheme):
    async def token(request):
        assert dict(request.query) == {"service": "stub", "scope": "repository:team/app:pull"}
        return web.json_response({"token": request.headers["Authorization"].removeprefix("Basic ")})

    async def content(request):
        if request.headers.get("Authorization") == f"{scheme} {LOGIN}":
            return web.json_response(CONTENT[request.match_info["part"]])
        challenge = f'{scheme} realm="{request.url.with_path("/token")}",service="stub"'
        return web.Response(status=401, headers={"WWW-Authenticate": challenge})

    app = web.Application()
    app.add_routes([web.get("/token", token), web.get("/v2/team/app/{part:.*}", content)])
    async with TestServer(app) as server:
        address = f"127.0.0.1:{server.port}"
        (tmp_path / "config.json").write_text(json.dumps({"auths": {address: {"auth": LOGIN}}}))
        monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
        assert await image_config(f"{address}/team/app:1", "arm64") == {"Entrypoint": ["serve"]}
        with pytest.raises(ImageError, match="no build for s390x"):
            await image_config(f"{address}/team/app:1", "s390x")


async def test_image_that_no_registry_has_is_looked_for_in_docker(dead_port):
    name = f"127.0.0.1:{dead_port}/farhand-test-only-here"
    with closing(docker.from_env().api) as api:
        api.tag(foreign_images.non_root(), name)
        try:
            assert (await image_config(name, "amd64"))["Entrypoint"] == ["/bin/sh"]
        finally:
            api.remove_image(name)
