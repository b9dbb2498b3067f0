"""Forwarding, watches and usage in a real pod."""

import random

import pytest

from harness.sandbox import FileEvent
from tests.ports.serving import dial, exchange, server_in

pytestmark = pytest.mark.slow


async def test_a_forwarded_connection_outlasts_the_exec_streams_that_carry_it(namespace):
    data = random.Random(0).randbytes(8 << 20)
    async with (
        namespace.open(memory="256m") as box,
        server_in(box) as server,
        box.forward(server.port) as port,
    ):
        assert await box.ports() == [server.port]
        assert await exchange(port.address, b"e" + data) == data
        async with dial(port.address, b"e" + data) as (reader, writer):
            start = await reader.readexactly(1 << 20)
            await box.operations.bulk_connection.disconnect()
            await box.operations.redial()
            writer.write_eof()
            assert start + await reader.read() == data

        async with box.watch("/tmp") as watch:
            await box.make_folder("/tmp/new")
            assert await anext(watch) == FileEvent("created", "/tmp/new", is_folder=True)
        usage = await box.usage()
        assert 0 < usage.memory < usage.memory_limit == 256 << 20
