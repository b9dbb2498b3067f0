import os
import socket
from contextlib import AsyncExitStack

import pytest

from harness.llm import open_adapter
from harness.testing.servers import SERVERS
from tests.llm.tapes import Tape


@pytest.fixture(autouse=True)
def no_provider_settings(request, monkeypatch):
    """Keeps the developer's own keys and gateways out of every test but the one that asks for them."""
    if request.path.name != "test_hosted.py":
        for name in ("API_KEY", "AUTH_TOKEN", "BASE_URL"):
            monkeypatch.delenv(f"ANTHROPIC_{name}", raising=False)
            monkeypatch.delenv(f"OPENAI_{name}", raising=False)


@pytest.fixture(params=SERVERS)
def wire(request):
    return request.param


@pytest.fixture
async def serve():
    """Starts a strict server and opens an adapter on it. The test fails if a request breaks a rule."""
    servers = []
    async with AsyncExitStack() as stack:

        async def start(wire, script, server=None, **options):
            server = await stack.enter_async_context(SERVERS[wire](script, **server or {}))
            adapter = open_adapter(server.model, base_url=server.url, **{"backoff": 0.001, **options})
            stack.push_async_callback(adapter.aclose)
            servers.append(server)
            return server, adapter

        yield start
    assert [refusal for server in servers for refusal in server.refusals] == []


@pytest.fixture
async def play():
    """Starts a `Tape` of responses, and opens an adapter for `WIRE:NAME` on it."""
    async with AsyncExitStack() as stack:

        async def start(model, *responses, **options):
            tape = await stack.enter_async_context(Tape(responses))
            adapter = open_adapter(
                model, base_url=f"http://127.0.0.1:{tape.port}", **{"backoff": 0, **options}
            )
            stack.push_async_callback(adapter.aclose)
            return tape, adapter

        yield start


@pytest.fixture
def loopback_only(monkeypatch):
    """Unsets the proxies, refuses to look up or dial any other host, and fails the test that tries."""
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    strays = []

    def guard(owner, name, host_of):
        original = getattr(owner, name)

        def guarded(*arguments, **options):
            if (host := host_of(*arguments)) not in ("127.0.0.1", b"127.0.0.1"):
                strays.append(host)
                raise OSError(f"A test may not reach {host!r}.")
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, guarded)

    guard(socket, "getaddrinfo", lambda host, *_: host)
    guard(socket.socket, "connect", lambda _, address: address[0])
    yield
    assert strays == []
