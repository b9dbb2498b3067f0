"""The host against an agent that is in the wrong hands. The agents here are the tests' own."""

import asyncio
import contextlib
import tempfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.proxy import ProtocolError, ProxyManager
from harness.proxy.pending import PendingOperations
from harness.testing.managers import Watch, operation, pieces, script
from sandbox_agent.shared.grpc_library import grpc
from sandbox_agent.wire import sandbox_pb2 as wire
from tests.transport.clock import run_virtually

pytestmark = pytest.mark.usefixtures("agent")

WELCOME = wire.Welcome(protocol_version=1, boot_id="boot", kinds=["command", "view_image", "read_file"])
GREETING = wire.OperateResponse(welcome=WELCOME).SerializeToString()

sizes = st.sampled_from([0, 1, 7, 50, 2**40, 2**64 - 1])
numbers = st.sampled_from([0, 1, 7, 99, -1, 2**31 - 1])
texts = st.sampled_from(["", "image/png", "text/html", "\x1b[2J", "x" * 5000])
blobs = st.sampled_from([b"", b"abc", bytes(200)])
sides = st.sampled_from([0, 5, 2**31])
results = st.one_of(
    st.just(wire.Result()),
    st.just(wire.Result(done=wire.Done())),
    st.builds(wire.Result, failure=st.builds(wire.Failure, kind=numbers, message=texts, errno=numbers)),
    st.builds(wire.Result, file=st.builds(wire.FileContent, data=blobs)),
    st.builds(
        wire.Result, picture=st.builds(wire.Picture, data=blobs, media_type=texts, width=sides, height=sides)
    ),
    st.builds(
        wire.Result,
        command=st.builds(
            wire.CommandResult,
            exit_code=st.none() | numbers,
            stdout_bytes=sizes,
            log_path=texts,
            duration_seconds=st.floats(),
        ),
    ),
)
updates = st.builds(
    wire.Update,
    id=st.sampled_from(["1", "2", "3", "unasked"]),
    started=st.none() | st.builds(wire.Started, log_path=texts),
    output=st.lists(st.builds(wire.Output, stream=st.integers(0, 3), offset=sizes, data=blobs), max_size=3),
    result=st.none() | results,
)


@settings(max_examples=150)
@given(st.lists(st.tuples(updates, st.sampled_from([0, 0, 0, 1])), max_size=8))
def test_listeners_hear_only_what_is_sound_whatever_arrives(arrivals):
    async def main():
        ledger = PendingOperations(lambda: None)
        ledger.connected(WELCOME)
        watches = {
            "command": Watch(ledger, script(ledger, "", id="1", head=10, tail=10)),
            "picture": Watch(ledger, operation(ledger, id="2", view_image=wire.ViewImage(max_bytes=100))),
            "file": Watch(ledger, operation(ledger, id="3", read_file=wire.ReadFile(max_bytes=100))),
        }
        for update, slip in arrivals * 2:
            update.tag = int(update.id) + slip if update.id.isdigit() else 1
            ledger.receive(wire.OperateResponse(updates=[update]))
        ledger.fail(ProtocolError("Enough."))
        for kind, watch in watches.items():
            result = await watch.result()
            assert result.WhichOneof("kind") in (kind, "failure")
            assert result.ByteSize() < 2100
            assert watch.state.stdout.kept + watch.state.stderr.kept <= 40
            assert result.failure.kind in wire.FailureKind.values()
            assert result.picture.media_type in ("", "image/png")
            assert len(result.file.data) + len(result.picture.data) <= 100
            assert 0 <= result.command.exit_code < 256

    run_virtually(main())


@contextlib.asynccontextmanager
async def impostor(**answers):
    """Serves each method by sending some bytes, or a status, and then keeping silent."""

    def handler(messages):
        async def behaviour(_, context):
            await context.read()
            for message in messages:
                await (context.write(message) if isinstance(message, bytes) else context.abort(*message))
            await asyncio.Future()

        return grpc.stream_stream_rpc_method_handler(behaviour)

    handlers = {method: handler(messages) for method, messages in answers.items()}
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler("farhand.v1.SandboxService", handlers)]
    )
    with tempfile.TemporaryDirectory() as folder:
        server.add_insecure_port(f"unix:{folder}/socket")
        await server.start()
        try:
            yield f"{folder}/socket"
        finally:
            await server.stop(None)


@pytest.mark.parametrize(
    "greeting",
    [
        pytest.param(b"\xff\xff", id="malformed"),
        pytest.param(b"", id="missing"),
        pytest.param(bytes(5 << 20), id="oversized"),
        pytest.param(wire.Welcome(protocol_version=2, boot_id="boot"), id="newer"),
        pytest.param(wire.Welcome(protocol_version=1, boot_id="b" * 9999), id="long-boot"),
        pytest.param((grpc.StatusCode.FAILED_PRECONDITION, "\x1b[2J" + "x" * 3000), id="noisy-status"),
    ],
)
async def test_a_bad_greeting_is_the_hosts_own_error(greeting):
    if isinstance(greeting, wire.Welcome):
        greeting = wire.OperateResponse(welcome=greeting).SerializeToString()
    async with impostor(Operate=[greeting]) as address:
        with pytest.raises(ProtocolError) as caught:
            await ProxyManager.connect(address, "token", timeout=20)
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 500


async def test_a_malformed_update_ends_the_connection_for_good():
    async with impostor(Operate=[GREETING, GREETING, b"\xff\xff"]) as address:
        proxy = ProxyManager(address, "token", None, 20)
        assert await Watch(proxy, script(proxy, "")).failure() == wire.FAILURE_KIND_INTERRUPTED
        assert isinstance(proxy.failure, ProtocolError)
        await proxy.close()


async def test_a_gap_in_fetched_bytes_or_a_false_confirmation_is_never_taken_for_data(monkeypatch):
    monkeypatch.setattr("harness.proxy.manager._FLUSH_SECONDS", 0)
    chunks = [
        wire.Chunk(data=b"abc"),
        wire.Chunk(offset=1, data=b"bcd"),
        wire.Chunk(offset=9, data=b"z", end=True),
    ]
    fetched = [wire.FetchResponse(chunk=chunk).SerializeToString() for chunk in chunks]
    fed = [wire.FeedResponse(offset=2**63).SerializeToString(), (grpc.StatusCode.OUT_OF_RANGE, "")]
    async with (
        impostor(Operate=[GREETING], Fetch=fetched, Feed=fed) as address,
        await ProxyManager.connect(address, "token") as proxy,
    ):
        watch = Watch(proxy, script(proxy, "", streamed_input=True, streamed_output=True))
        output = proxy.fetch(watch.id)
        assert [await anext(output), await anext(output)] == [b"abc", b"d"]
        with pytest.raises(ProtocolError):
            await anext(output)
        with pytest.raises(ProtocolError):
            await proxy.feed(watch.id, pieces(bytes(1 << 20), 1000))
