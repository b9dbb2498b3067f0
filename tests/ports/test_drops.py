"""Connections through a cable that is cut, to a real agent that is a child of this process."""

import asyncio
import contextlib
import random

import pytest

from harness.sandbox import OperationError
from harness.sandbox.ports import ForwardedPort
from harness.sandbox.ports.connection import connect_operation, open_connection
from harness.sandbox.transport import live_call
from harness.sandbox.transport.calls import OperationClient
from harness.sandbox.watch import FileWatch
from sandbox_agent.shared.streams import SocketStream, copy_stream
from sandbox_agent.shared.tcp import MAX_CONNECTIONS
from tests.ports.serving import exchange
from tests.transport.agents import Agent, Cable


@pytest.fixture
async def echo():
    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await copy_stream(*[SocketStream(reader, writer)] * 2)

    server = await asyncio.start_server(serve, "127.0.0.1", backlog=1024)
    yield server.sockets[0].getsockname()[1]
    server.close()


def client_of(proxy):
    return OperationClient(proxy, "test", proxy.boot_id)


async def test_no_byte_is_lost_or_repeated_however_often_the_connection_drops(echo):
    payloads = [random.Random(seed).randbytes(4 << 20) for seed in range(3)]
    with Agent() as agent:
        async with Cable(agent.socket) as cable, await agent.connect(cable.socket) as proxy:
            cable.cut_every = 6 << 20
            async with contextlib.aclosing(ForwardedPort(client_of(proxy), echo, 0, None)) as port:
                assert await asyncio.gather(*(exchange(port.address, each) for each in payloads)) == payloads
            assert cable.cuts >= 3


async def test_a_lost_hosts_connections_and_watches_do_not_hold_the_lease(echo, monkeypatch):
    monkeypatch.setattr(live_call, "ORPHAN_SECONDS", 0.1)
    with Agent() as agent:
        async with await agent.connect() as proxy:
            client = client_of(proxy)
            await open_connection(client, connect_operation(echo))
            await FileWatch._open(client, ".", True, None)
            proxy.set_lease(0)
        assert await asyncio.to_thread(agent.process.wait, 60) == 0
        await client.aclose("Closed.")


@pytest.mark.slow
async def test_one_connection_too_many_is_refused_and_the_rest_go_on(echo):
    with Agent() as agent:
        async with await agent.connect() as proxy:
            client = client_of(proxy)

            def connect():
                return open_connection(client, connect_operation(echo))

            first, second, *_ = await asyncio.gather(*(connect() for _ in range(MAX_CONNECTIONS)))
            with pytest.raises(OperationError, match="512 connections are open"):
                await connect()
            await first.send(b"x")
            assert await first.receive() == b"x"
            await second.aclose()
            await connect()
            await client.aclose("Closed.")
