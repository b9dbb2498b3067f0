"""Proxies and certificates from the environment work, or the error names the one at fault."""

import asyncio
import ssl
import struct
from contextlib import asynccontextmanager, suppress

import pytest
import trustme

from harness.llm import open_adapter
from harness.llm.errors import ModelAccessError, ModelError
from harness.testing.servers import SERVERS
from tests.llm.histories import ask

pytestmark = pytest.mark.usefixtures("loopback_only")

BEHIND_PROXY = "http://model.invalid/v1"


@pytest.fixture(params=["anthropic", "openai"])
def wire(request):
    """One for each SDK."""
    return request.param


@asynccontextmanager
async def relay(port, greet=None, tls=None):
    """Passes connections on to a loopback port, after `greet` has had its say. Yields its own port."""
    pumps = []

    async def pump(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                writer.write(data)
        writer.close()

    async def accept(reader, writer):
        if greet and not await greet(reader, writer):
            return writer.close()
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", port)
        pumps.append(asyncio.gather(pump(reader, inner_writer), pump(inner_reader, writer)))
        return None

    async with await asyncio.start_server(accept, "127.0.0.1", 0, ssl=tls) as server:
        yield server.sockets[0].getsockname()[1]
        await asyncio.gather(*pumps)


async def socks5(reader, writer):
    await reader.readexactly((await reader.readexactly(2))[1])
    writer.write(b"\5\0")
    host = await reader.readexactly((await reader.readexactly(5))[4] + 2)
    writer.write(b"\5\0\0\1" + bytes(6))
    return host == b"model.invalid" + struct.pack(">H", 80)


async def not_socks(reader, writer):
    await reader.read(3)
    writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")


async def reply_from(model, url):
    adapter = open_adapter(model, base_url=url)
    try:
        return (await ask(adapter, progress=lambda event: event.text)).message.text
    finally:
        await adapter.aclose()


async def test_a_socks_proxy_is_used(wire, monkeypatch):
    async with SERVERS[wire](["Through."]) as server, relay(server.port, socks5) as port:
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{port}")
        assert await reply_from(server.model, BEHIND_PROXY) == "Through."


async def test_a_proxy_that_speaks_something_else_is_named(wire, monkeypatch, dead_port):
    async with relay(dead_port, not_socks) as port:
        monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{port}")
        with pytest.raises(ModelError, match="Check the proxy in ALL_PROXY"):
            await reply_from(f"{wire}:m", BEHIND_PROXY)


@pytest.mark.parametrize(
    ("variable", "proxy", "words"),
    [
        ("ALL_PROXY", "socks5://me:hunter2@127.0.0.1:{}", "Check the proxy in ALL_PROXY"),
        ("HTTP_PROXY", "http://me:hunter2@127.0.0.1:{}", "Check the proxy in HTTP_PROXY"),
        ("ALL_PROXY", "socks4://me:hunter2@127.0.0.1:{}", "ALL_PROXY must be a URL"),
        ("HTTP_PROXY", "http://me:hunter2@127.0.0.1:port", "HTTP_PROXY must be a URL"),
    ],
)
async def test_a_proxy_that_cannot_work_is_named(wire, monkeypatch, dead_port, variable, proxy, words):
    monkeypatch.setenv(variable, proxy.format(dead_port))
    with pytest.raises(ModelError, match=words) as raised:
        await reply_from(f"{wire}:m", BEHIND_PROXY)
    assert "hunter2" not in str(raised.value)


async def test_a_local_server_needs_neither_proxy_nor_certificates(wire, monkeypatch, tmp_path):
    monkeypatch.setenv("ALL_PROXY", "socks4://127.0.0.1:1")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    async with SERVERS[wire](["Direct."]) as server:
        assert await reply_from(server.model, server.url) == "Direct."


@pytest.mark.parametrize("content", [None, "not a certificate"])
async def test_an_unreadable_certificate_file_is_named(wire, monkeypatch, tmp_path, dead_port, content):
    path = tmp_path / "authority.pem"
    if content:
        path.write_text(content)
    monkeypatch.setenv("SSL_CERT_FILE", str(path))
    with pytest.raises(ModelAccessError, match=r"SSL_CERT_FILE \(.*authority\.pem\)"):
        await reply_from(f"{wire}:m", f"https://127.0.0.1:{dead_port}")


async def test_an_untrusted_certificate_gets_advice_that_works(wire, monkeypatch, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    async with SERVERS[wire](["Trusted."]) as server, relay(server.port, tls=tls) as port:
        url = f"https://127.0.0.1:{port}/v1"
        with pytest.raises(ModelAccessError, match=r"certificate verify failed.* set SSL_CERT_FILE"):
            await reply_from(server.model, url)
        authority.cert_pem.write_to_path(tmp_path / "authority.pem")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "authority.pem"))
        assert await reply_from(server.model, url) == "Trusted."


async def test_https_to_a_plain_server_says_so(wire, dead_port):
    async with relay(dead_port, not_socks) as port:
        with pytest.raises(ModelError, match="speaks HTTPS"):
            await reply_from(f"{wire}:m", f"https://127.0.0.1:{port}")
