"""A host that has a proxy of its own. That proxy is the test's, on loopback, and connects nowhere."""

import asyncio
import contextlib
import os
import socket
from types import SimpleNamespace

import pytest

from harness.sandbox.egress import Allowlist
from harness.sandbox.egress.gate import DestinationGate
from harness.sandbox.egress.http_proxy import serve
from sandbox_agent.shared.streams import SocketStream
from tests.egress.servers import web_server

ADDRESSES = {"inner.test": ["10.0.0.1"], "local.test": ["127.0.0.1"]}
CONNECT = "CONNECT {} HTTP/1.1\r\nHost: x\r\n\r\n"
GET = "GET http://{} HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"


@pytest.fixture
async def upstream(monkeypatch):
    proxy = SimpleNamespace(asked=[], answer=b"HTTP/1.1 200 OK\r\n\r\ngreeting")

    async def answer(reader, writer):
        proxy.asked.append((await reader.readuntil(b"\r\n\r\n")).decode())
        writer.write(proxy.answer)
        writer.close()

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        for name in ("http_proxy", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://ann:p%40ss@127.0.0.1:{server.sockets[0].getsockname()[1]}")
        yield proxy


async def exchange(request, allowed=("*.test",)):
    async def resolve(name):
        return ADDRESSES.get(name, [])

    ours, theirs = [SocketStream(*await asyncio.open_connection(sock=end)) for end in socket.socketpair()]
    async with contextlib.aclosing(ours), contextlib.aclosing(theirs):
        await ours.send(request.encode())
        await ours.end()
        await serve(theirs, DestinationGate(Allowlist(allowed), None, None, resolve))
        return b"".join([data async for data in chunks(ours)]).decode()


async def chunks(stream):
    while data := await stream.receive():
        yield data


@pytest.mark.parametrize(
    ("request_text", "first_line"),
    [
        (CONNECT.format("Site.test.:443"), "CONNECT site.test:443 HTTP/1.1"),
        (GET.format("site.test/a?b"), "GET http://site.test/a?b HTTP/1.1"),
        (GET.format("site.test:8080"), "GET http://site.test:8080/ HTTP/1.1"),
    ],
)
async def test_an_allowed_name_that_only_the_proxy_can_resolve_goes_through_it(
    upstream, request_text, first_line
):
    answer = await exchange(request_text)
    assert answer.startswith("HTTP/1.1 200")
    assert "greeting" in answer
    (asked,) = upstream.asked
    assert asked.splitlines()[0] == first_line
    assert "Proxy-Authorization: Basic YW5uOnBAc3M=" in asked


@pytest.mark.parametrize("host", ["other.example", "inner.test", "local.test"])
async def test_the_proxy_is_no_way_round_the_list(upstream, host):
    assert (await exchange(CONNECT.format(f"{host}:443"))).startswith("HTTP/1.1 403")
    assert upstream.asked == []


async def test_loopback_and_no_proxy_are_dialled_directly(upstream, monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", ".near.test")
    assert "found no address" in await exchange(GET.format("site.near.test"))
    with web_server(tmp_path) as server:
        site = f"127.0.0.1:{server.server_port}"
        assert "Proxy-Authorization" not in (answer := await exchange(GET.format(f"{site}/headers"), [site]))
    assert answer.startswith("HTTP/1.1 200")
    assert upstream.asked == []


async def test_a_proxy_that_refuses_or_is_down_is_named_without_its_password(upstream, monkeypatch):
    upstream.answer = b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n"
    assert "502 The host's own proxy gave status 407" in await exchange(CONNECT.format("site.test:443"))
    for address in ("http://ann:secret@127.0.0.1:1", "http://ann:secret@127.0.0.1:x"):
        monkeypatch.setenv("HTTPS_PROXY", address)
        answer = await exchange(CONNECT.format("site.test:443"))
        assert "502 Farhand could not connect to the host's own proxy" in answer
        assert "secret" not in answer
