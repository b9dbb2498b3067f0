import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest
from e2b import AuthenticationException, RateLimitException, Sandbox, SandboxState

from harness import Sessions
from harness.integrations.e2b.access import Throttle
from harness.integrations.e2b.errors import ApiError
from harness.integrations.e2b.store import ServerStore
from tests.hosts.e2b.servers import until


async def prune_nothing(engine, *, spare, engine_options):
    return spare  # Other tests' sandboxes are on this engine.


async def spared_by_prune():
    async with Sessions() as sessions:
        return await sessions.prune()


def test_a_key_has_only_its_own_within_its_quota_until_it_is_revoked(server, sandbox, monkeypatch):
    secret = server.key("add", "ada", "--max-sandboxes", "1", "--max-templates", "0")
    ada = server.client(secret) | {"retries": 0}
    assert not any(secret.encode() in path.read_bytes() for path in server.folder.glob("serve.db*"))

    assert Sandbox.list(**ada).next_items() == []
    for method, action in [
        ("GET", ""),
        ("GET", "/metrics"),
        ("DELETE", ""),
        *(("PUT", f"/{name}") for name in ("network", "paused-retention")),
        *(("POST", f"/{name}") for name in ("connect", "timeout", "pause", "fork", "snapshots")),
    ]:
        url = f"{server.url}/sandboxes/{sandbox.sandbox_id}{action}"
        assert httpx.request(method, url, headers={"x-api-key": secret}).status_code == 404, url

    with ThreadPoolExecutor() as threads:
        attempts = [threads.submit(Sandbox.create, **ada) for _ in range(4)]
    [own] = [each.result() for each in attempts if not isinstance(each.exception(), RateLimitException)]
    for more in (own.fork, own.create_snapshot):
        with pytest.raises(RateLimitException, match="quota"):
            more()
    assert "1 of 1" in server.key("list")
    borrowed = {"e2b-sandbox-id": sandbox.sandbox_id, "x-access-token": own._envd_access_token}
    assert httpx.get(f"{server.url}/files?path=/etc/passwd", headers=borrowed).status_code == 401

    server.key("revoke", "ada")
    with pytest.raises(AuthenticationException):
        own.get_info()
    assert not own.is_running()
    until(lambda: not server.is_running(own.sandbox_id))
    monkeypatch.setattr("harness.agent.sessions.prune_sandboxes", prune_nothing)
    assert own.sandbox_id in asyncio.run(spared_by_prune())

    renewed = server.client(server.add_key("ada"))
    assert Sandbox.get_info(own.sandbox_id, **renewed).state == SandboxState.PAUSED
    with pytest.raises(AuthenticationException):
        own.get_info()
    server.key("revoke", "ada", "--remove")
    until(lambda: own.sandbox_id not in server.containers())
    assert sandbox.is_running()


def test_a_build_and_its_uploads_are_only_for_its_key_while_that_is_valid(server):
    own, other = ({"x-api-key": server.add_key(name)} for name in ("builder", "bystander"))
    with httpx.Client(base_url=server.url) as api:
        opened = api.post("/v3/templates", headers=own, json={"name": "private"}).json()
        template = f"/templates/{opened['templateID']}"
        build = f"{template}/builds/{opened['buildID']}"
        for method, path in [
            ("GET", f"{template}/files/a"),
            ("GET", f"{build}/status"),
            ("POST", f"/v2{build}"),
        ]:
            assert api.request(method, path, headers=other).status_code == 404, path
        used, late = (api.get(f"{template}/files/a", headers=own).json()["url"] for _ in range(2))
        assert [api.put(used, content=b"x").status_code for _ in range(2)] == [200, 401]
        with closing(ServerStore(server.folder)) as store:
            store.revoke_key(store.key_named("builder"))
        assert api.put(late, content=b"x").status_code == 401


def test_a_caller_that_is_too_fast_waits_and_holds_up_no_other():
    throttle = Throttle(10)
    for _ in range(20):
        throttle.count("fast", now=0)
    with pytest.raises(ApiError, match="10 such requests"):
        throttle.count("fast", now=0)
    throttle.count("other", now=0)
    throttle.count("fast", now=0.2)
