"""The proxy and a real agent, over real gRPC, with connections that fail."""

import asyncio
import hashlib
import os
import random
import subprocess
import sys

import pytest

from harness.proxy import (
    AuthenticationError,
    ProtocolError,
    ProxyClosedError,
    ProxyManager,
    SandboxGoneError,
    TransferError,
)
from harness.proxy.pending import PendingOperations
from harness.testing.managers import Watch, operation, pieces, script
from sandbox_agent.wire import sandbox_pb2 as wire
from tests.transport.agents import TOKEN, Agent, Cable


async def read_all(chunks):
    return b"".join([chunk async for chunk in chunks])


async def test_a_command_runs_once_and_loses_nothing_through_cuts(agent, cable, proxy):
    watch = Watch(proxy, script(proxy, "echo >> runs; for n in $(seq 30); do echo $n.; sleep 0.01; done"))
    for number in (3, 10, 17):
        await watch.printed(b"%d.\n" % number)
        cable.cut()
    assert await watch.succeeded() == b"".join(b"%d.\n" % number for number in range(1, 31))
    assert (agent.workdir / "runs").read_text() == "\n"


async def test_a_cancel_given_while_cut_off_arrives(cable, proxy):
    watch = Watch(proxy, script(proxy, "echo begun; sleep 600"))
    await watch.printed(b"begun")
    cable.is_plugged = False
    cable.cut()
    proxy.cancel(watch.id)
    await asyncio.sleep(0.05)
    cable.is_plugged = True
    assert (await watch.result()).command.cancelled


async def test_transfers_go_on_from_where_they_were_cut(cable, proxy):
    data = random.Random(1).randbytes(40 << 20)
    cable.cut_every = 5_000_000
    watch = Watch(proxy, script(proxy, "cat", streamed_input=True, streamed_output=True))
    _, echoed = await asyncio.gather(proxy.feed(watch.id, pieces(data)), read_all(proxy.fetch(watch.id)))
    await watch.succeeded()
    assert hashlib.sha256(echoed).digest() == hashlib.sha256(data).digest()
    assert cable.cuts > 10


async def test_a_host_that_goes_away_does_not_end_the_input_and_another_can_finish_it(agent, proxy):
    cat = script(proxy, "cat; echo ended", streamed_input=True)
    async with await agent.connect() as first:
        watch = Watch(first, cat)

        async def half():
            yield b"one\n"
            await asyncio.Future()

        feeding = asyncio.create_task(first.feed(cat.id, half()))
        await watch.printed(b"one\n")
    await feeding
    assert isinstance(first.failure, ProxyClosedError)
    watch = Watch(proxy, cat)
    await proxy.feed(cat.id, pieces(b"one\ntwo\n", 3))
    assert await watch.succeeded() == b"one\ntwo\nended\n"


async def test_an_acknowledgement_waits_for_a_reader_that_may_need_the_output_again(cable, proxy):
    zeros = script(proxy, "head -c 6000000 /dev/zero", streamed_output=True)
    await Watch(proxy, zeros).succeeded()
    chunks = proxy.fetch(zeros.id)
    first = await anext(chunks)
    proxy.acknowledge(zeros.id)
    await Watch(proxy, operation(proxy, ping=wire.Ping())).result()
    cable.cut()
    assert first + await read_all(chunks) == bytes(6_000_000)
    assert await Watch(proxy, zeros).failure() == wire.FAILURE_KIND_EXPIRED


async def test_a_conflicting_operation_neither_feeds_nor_reads_the_one_that_has_its_id(agent, proxy):
    streams = {"streamed_input": True, "streamed_output": True, "keep_result": True}
    first = Watch(proxy, script(proxy, "cat", **streams))
    await proxy.catch_up()
    async with await agent.connect() as other:
        second = Watch(other, script(other, "tac", id=first.id, **streams))
        fed = other.feed(first.id, pieces(b"wrong"))
        assert await asyncio.gather(fed, read_all(other.fetch(first.id))) == [None, b""]
        assert await second.failure() == wire.FAILURE_KIND_CONFLICT
    await proxy.feed(first.id, pieces(b"right"))
    assert await read_all(proxy.fetch(first.id)) == b"right"


async def test_output_lost_after_a_good_result_is_an_error_and_never_a_short_file():
    with Agent() as agent:
        async with await agent.connect() as proxy:
            watch = Watch(proxy, script(proxy, "echo data", streamed_output=True))
            await watch.succeeded()
            agent.stop()
            with pytest.raises(TransferError):
                await read_all(proxy.fetch(watch.id))


async def test_closing_delivers_the_last_acknowledgement(agent, proxy):
    async with await agent.connect() as first:
        echo = script(first, "echo")
        await Watch(first, echo).succeeded()
        first.acknowledge(echo.id)
    assert await Watch(proxy, echo).failure() == wire.FAILURE_KIND_EXPIRED


async def test_a_wrong_token_is_refused_at_once(agent):
    with pytest.raises(AuthenticationError, match="ticket"):
        await ProxyManager.connect(agent.socket, "another token", timeout=20)


async def test_a_host_of_another_version_is_told_so(agent, monkeypatch):
    monkeypatch.setattr(
        PendingOperations, "hello", lambda _: wire.OperateRequest(hello=wire.Hello(protocol_versions=[2]))
    )
    with pytest.raises(ProtocolError, match="only protocol version 1"):
        await agent.connect()


async def test_connect_gives_up_with_the_engines_reason_or_at_its_timeout(tmp_path):
    async def ended():
        return "It exited with status 1."

    with pytest.raises(SandboxGoneError, match="status 1"):
        await ProxyManager.connect(tmp_path / "missing", TOKEN, ended=ended)
    with pytest.raises(SandboxGoneError, match="did not answer"):
        await ProxyManager.connect(tmp_path / "missing", TOKEN, timeout=0.05)


async def test_a_restarted_agent_interrupts_and_an_ended_one_says_why():
    with Agent() as agent:
        async with await agent.connect() as proxy:
            watch = Watch(proxy, script(proxy, "echo >> runs; echo begun; sleep 600"))
            await watch.printed(b"begun")
            agent.stop()
            agent.start()
            assert await watch.failure() == wire.FAILURE_KIND_INTERRUPTED
            assert await Watch(proxy, script(proxy, "cat runs")).succeeded() == b"\n"
            assert proxy.failure is None

            watch = Watch(proxy, script(proxy, "cat", streamed_input=True, streamed_output=True))
            agent.stop()
            assert await read_all(proxy.fetch(watch.id)) == b""
            assert await watch.failure() == wire.FAILURE_KIND_INTERRUPTED
            assert await Watch(proxy, script(proxy, "true")).failure() == wire.FAILURE_KIND_INTERRUPTED
            assert str(proxy.failure) == "The agent's process has ended."


async def test_the_proxy_outlasts_its_timeout_while_the_engine_says_that_the_sandbox_lives(agent, cable):
    asked = asyncio.Queue()
    async with await agent.connect(cable.socket, ended=lambda: asked.put(None), timeout=0.6) as proxy:
        cable.is_plugged = False
        cable.cut()
        watch = Watch(proxy, script(proxy, "echo ok"))
        for _ in range(4):
            await asked.get()
        cable.is_plugged = True
        assert await watch.succeeded() == b"ok\n"


@pytest.mark.parametrize(
    "damage", ["rm ../socket", "rm ../socket; mkdir -p ../socket/in", "chmod 0 ../socket"]
)
async def test_the_agent_stays_reachable_when_a_command_spoils_its_socket(damage):
    with Agent() as agent:
        async with await agent.connect() as proxy:
            await Watch(proxy, script(proxy, damage)).succeeded()
            watch = Watch(proxy, script(proxy, "echo bulk", streamed_output=True))
            assert await read_all(proxy.fetch(watch.id)) == b"bulk\n"
        async with await agent.connect() as proxy:
            assert await Watch(proxy, script(proxy, "echo ok")).succeeded() == b"ok\n"


async def test_a_host_that_stops_reading_costs_the_agent_little_memory():
    with Agent() as agent:
        async with Cable(agent.socket) as cable, await agent.connect(cable.socket) as proxy:
            flood = "echo begun; sleep 0.1; head -c 600000000 /dev/zero; echo end; : > done"
            watch = Watch(proxy, script(proxy, flood, head=1 << 20, tail=1 << 20))
            await watch.printed(b"begun")
            before = agent.memory()
            cable.flowing.clear()
            async with await agent.connect() as other:
                await Watch(other, script(other, "until [ -e done ]; do sleep 0.05; done")).succeeded()
            cable.flowing.set()
            await watch.succeeded()
            assert watch.state.stdout.tail.endswith(b"\0end\n")
            assert agent.memory() - before < 32 << 20


async def test_a_hundred_proxies_share_a_few_threads_and_leave_nothing_behind(agent, proxy):
    def held():
        return len(os.listdir("/proc/self/fd")), len(asyncio.all_tasks())

    before, threads = held(), len(os.listdir("/proc/self/task"))
    proxies = await asyncio.gather(*(agent.connect() for _ in range(100)))
    for watch in [Watch(each, operation(each, ping=wire.Ping())) for each in proxies]:
        assert (await watch.result()).HasField("done")
    assert len(os.listdir("/proc/self/task")) - threads < 20
    await asyncio.gather(*(each.close() for each in proxies))
    async with asyncio.timeout(10):
        while any(now > then for now, then in zip(held(), before, strict=True)):
            await asyncio.sleep(0.01)


HOST = """
import asyncio, signal, subprocess, sys, threading
from harness.proxy import ProxyManager
from harness.testing.managers import Watch, script

async def main():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    async with await ProxyManager.connect(*sys.argv[1:]) as proxy:
        for _ in range(10):
            watch = Watch(proxy, script(proxy, "echo ok"))
            forked = subprocess.run("env", preexec_fn=lambda: None, capture_output=True, check=True)
            assert (forked.stderr, await watch.succeeded()) == (b"", b"ok\\n")
        assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
    assert b"GRPC_" not in forked.stdout, "variables leak to the host's children"

for _ in range(2):
    asyncio.run(main())
threads = [threading.Thread(target=asyncio.run, args=[main()]) for _ in range(3)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
"""


def test_the_host_can_fork_and_run_several_loops_and_hears_nothing(agent):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("GRPC_")}
    done = subprocess.run(
        [sys.executable, "-W", "error::ResourceWarning", "-c", HOST, agent.socket, TOKEN],
        capture_output=True,
        text=True,
        env=variables,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
