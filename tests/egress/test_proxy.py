"""The whole way out, from the agent's loopback port to a server on the host's, byte by byte."""

import asyncio
import contextlib
import json
import random
from types import SimpleNamespace

import pytest

from harness.proxy import ProxyManager
from harness.sandbox import Hooks, Sandbox
from harness.sandbox.egress import Allowlist, EgressServer
from harness.testing.managers import Watch, script
from tests.egress.servers import web_server
from tests.transport.agents import Agent, Cable

BIG = random.Random(0).randbytes(12 << 20)


class OlderProxy(ProxyManager):
    @property
    def kinds(self):
        return super().kinds - {"accept"}


@pytest.fixture(scope="module", params=["accept", "carry"])
async def rig(request, anyio_backend, tmp_path_factory):
    """With "carry", the host takes the agent for one of a release that had no Accept operation."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "big").write_bytes(BIG)
    (folder / "small").write_bytes(b"small")

    async def resolve(name):
        return ["127.0.0.1"] if name == "site.test" else []

    with web_server(folder) as server, Agent("--egress") as agent:
        async with Cable(agent.socket) as cable, await agent.connect(cable.socket) as proxy:
            if request.param == "carry":
                proxy.__class__ = OlderProxy
            refused = []
            allowlist = Allowlist(["site.test", "lost.test", f"127.0.0.1:{server.server_port}"])
            egress = EgressServer(
                proxy, allowlist, on_refused=lambda *where: refused.append(where), resolve=resolve
            )
            egress.start()
            url = await Watch(proxy, script(proxy, "echo $https_proxy")).succeeded()
            port, site = int(url.rpartition(b":")[2]), f"site.test:{server.server_port}"
            yield SimpleNamespace(
                resumes=request.param == "accept",
                port=port,
                site=site,
                refused=refused,
                cable=cable,
                server=server,
            )
            await egress.close()


@contextlib.asynccontextmanager
async def connection(rig, request):
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
    with contextlib.closing(writer):
        writer.write(request.replace("SITE", rig.site).replace("\n", "\r\n").encode())
        yield reader, writer


async def exchange(rig, request, body=b""):
    async with connection(rig, request) as (reader, writer):
        writer.write(body)
        return await reader.read()


def get(path, headers="", origin="http://SITE"):
    return f"GET {origin}{path} HTTP/1.1\nHost: other.test\n{headers}Connection: close\n\n"


CONNECT = "CONNECT SITE HTTP/1.1\nHost: SITE\n\n"


async def test_a_plain_request_goes_to_its_urls_host_without_the_proxys_headers(rig):
    answer = await exchange(rig, get("/headers?a=1", "Proxy-Authorization: x\nX-Kept: 1\n"))
    arrived = json.loads(answer.partition(b"\r\n\r\n")[2])
    assert arrived == {"path": "/headers?a=1", "Host": rig.site, "Connection": "close", "X-Kept": "1"}


@pytest.mark.parametrize("request_text", [get("/big"), CONNECT + get("/big", origin="")])
async def test_a_large_download_arrives_whole(rig, request_text):
    assert (await exchange(rig, request_text)).endswith(b"\r\n\r\n" + BIG)


@pytest.mark.parametrize("is_chunked", [False, True])
async def test_a_large_upload_arrives_whole(rig, is_chunked):
    framing = "Transfer-Encoding: chunked" if is_chunked else f"Content-Length: {len(BIG)}"
    head = (
        f"POST http://SITE/echo HTTP/1.1\nHost: SITE\nExpect: 100-continue\nConnection: close\n{framing}\n\n"
    )
    async with connection(rig, head) as (reader, writer):
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 100")
        writer.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(BIG), BIG) if is_chunked else BIG)
        assert (await reader.read()).endswith(b"\r\n\r\n" + BIG)


async def test_a_tunnel_carries_the_answer_after_the_command_has_ended_its_side(rig):
    async with connection(rig, CONNECT + "GET /big HTTP/1.1\nHost: SITE\n\n") as (reader, writer):
        writer.write_eof()
        assert (await reader.read()).endswith(BIG)


async def test_each_request_on_a_connection_is_checked(rig):
    kept_alive = "GET http://SITE/small HTTP/1.1\nHost: SITE\n\n"
    answer = await exchange(rig, kept_alive * 2 + get("/", origin="http://other.test"))
    assert answer.count(b"\r\n\r\nsmall") == 2
    assert b"HTTP/1.1 403 Farhand refused other.test" in answer


@pytest.mark.parametrize(
    ("request_text", "where"),
    [
        ("CONNECT other.test:443 HTTP/1.1\nHost: x\n\n", ("other.test", 443)),
        ("HEAD http://other.test/ HTTP/1.1\nHost: SITE\n\n", ("other.test", 80)),
    ],
)
async def test_a_refusal_names_the_host_to_the_command_and_the_owner(rig, request_text, where):
    status = (await exchange(rig, request_text)).partition(b"\r\n")[0].decode()
    assert status.startswith("HTTP/1.1 403 Farhand refused other.test")
    assert status.endswith("allow_hosts=['other.test']")
    assert rig.refused[-1] == where


@pytest.mark.parametrize(
    ("request_text", "status"),
    [
        ("\x16\x03\x01 not HTTP\n\n", b"400"),
        (get("/small", origin=""), b"400"),
        (get("/", origin="http://SITE@other.test"), b"400"),
        (get("/", origin="ftp://SITE"), b"400"),
        ("CONNECT site.test:99999 HTTP/1.1\nHost: x\n\n", b"400"),
        pytest.param("GET http://SITE/ HTTP/1.1\nLong: " + "x" * 500_000, b"400", id="endless-header"),
        (get("/", origin="http://lost.test"), b"502"),
    ],
)
async def test_a_request_that_cannot_be_served_gets_a_status(rig, request_text, status):
    assert (await exchange(rig, request_text)).split()[1] == status


async def test_a_download_that_breaks_off_is_a_reset_and_never_an_end(rig):
    with pytest.raises(ConnectionResetError):
        await exchange(rig, get("/unfinished"))


@pytest.mark.parametrize("request_text", [get("/endless"), CONNECT + get("/endless", origin="")])
async def test_a_command_that_leaves_frees_its_server(rig, request_text):
    rig.server.abandoned.clear()
    async with connection(rig, request_text) as (reader, _):
        await reader.readuntil(b"more")
    assert await asyncio.to_thread(rig.server.abandoned.wait, 20)


async def test_a_cut_loses_nothing_or_with_an_older_agent_is_a_reset_and_later_requests_work(rig):
    async with connection(rig, CONNECT + get("/big", origin="")) as (reader, _):
        start = await reader.readuntil(BIG[:8])
        rig.cable.cut()
        later = asyncio.gather(*(exchange(rig, get("/small")) for _ in range(40)))
        with contextlib.nullcontext() if rig.resumes else pytest.raises(ConnectionResetError):
            assert (start + await reader.read()).endswith(b"\r\n\r\n" + BIG)
    assert [answer[-5:] for answer in await later] == [b"small"] * 40


async def test_a_second_handle_leaves_the_proxy_to_one_that_can_ask_until_that_has_gone():
    asked = []

    async def ask(host, port):
        asked.append(host)
        return False

    async def refusal(host):
        request = f"CONNECT {host}:443 HTTP/1.1\\r\\nHost: {host}\\r\\n\\r\\n"
        script = f"exec 3<>/dev/tcp/127.0.0.1/${{https_proxy##*:}}; printf '{request}' >&3; head -c 12 <&3"
        return (await other.run(script)).stdout

    hosts = [f"{name}.test" for name in "abcdef"]
    async with Sandbox.open(ask_hosts=True) as other:
        async with Sandbox.attach(other.ticket, hooks=Hooks(ask_host=ask)):
            await refusal("first.test")  # By now both listen.
            asked.clear()
            for host in hosts:
                await refusal(host)
        assert await refusal("last.test") == b"HTTP/1.1 403"
    assert asked == hosts
