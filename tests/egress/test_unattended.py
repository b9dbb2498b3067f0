import asyncio
import contextlib

from sandbox_agent.server import egress


async def test_a_connection_that_no_host_carries_is_told_so(monkeypatch):
    monkeypatch.setattr(egress, "_WAIT_SECONDS", 0.05)
    with contextlib.closing(egress.EgressService()) as service:
        reader, writer = await asyncio.open_connection("127.0.0.1", service.port)
        with contextlib.closing(writer):
            writer.write(b"CONNECT site.test:443 HTTP/1.1\r\nHost: site.test\r\n\r\n")
            assert (await reader.read()).startswith(b"HTTP/1.1 503 No Farhand host")
