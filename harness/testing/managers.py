"""A conformance suite for operation managers.

Subclass `ManagerConformance` under a name that pytest collects, and give it a `manager` fixture:

    class TestMyManager(ManagerConformance):
        @pytest.fixture
        async def manager(self):
            async with MyManager() as manager:
                yield manager

The tests are coroutines for asyncio, so pytest needs anyio's plugin or pytest-asyncio in auto mode.
They need a POSIX shell with its usual tools, and a workdir that they may write in. One manager can
serve all of them. `Watch` and the functions that make operations are also useful in your own tests.
"""

import asyncio
import hashlib
import random
import secrets
from collections.abc import AsyncIterator
from typing import Any

from sandbox_agent.manager import OPERATION_VERSION, OperationManager
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire

_TIMEOUT_SECONDS = 60


def operation(manager: OperationManager, **fields: Any) -> wire.Operation:
    """Make an operation for this manager, with a new id. `fields` set or override its fields."""
    defaults: dict[str, Any] = {
        "version": OPERATION_VERSION,
        "id": secrets.token_hex(8),
        "boot_id": manager.boot_id,
    }
    return wire.Operation(**defaults | fields)


def script(
    manager: OperationManager, text: str, *, head: int = 1 << 16, tail: int = 0, **fields: Any
) -> wire.Operation:
    """Make an operation that runs `text` in a shell, and keeps `head` and `tail` bytes of its output."""
    return operation(manager, command=wire.Command(script=text, head_bytes=head, tail_bytes=tail), **fields)


async def pieces(data: bytes, size: int = 1 << 20) -> AsyncIterator[bytes]:
    """Yield `data` in chunks of `size` bytes."""
    for start in range(0, len(data), size):
        yield data[start : start + size]


class Watch:
    """Submits an operation, collects its updates, and asserts that they come in a valid order."""

    def __init__(
        self, manager: OperationManager, operation: wire.Operation, offsets: wire.Offsets | None = None
    ) -> None:
        self.id = operation.id
        self.updates: list[wire.Update] = []
        self.state = OperationState(operation)
        self._offsets = offsets or wire.Offsets()
        self._changed = asyncio.Event()
        self.detach = manager.submit(operation, self._listen, offsets)

    @property
    def stdout(self) -> bytes:
        """All that was delivered, whether or not the operation asked to keep it."""
        outputs = (output for update in self.updates for output in update.output)
        return b"".join(output.data for output in outputs if output.stream == wire.STREAM_STDOUT)

    async def printed(self, text: bytes) -> None:
        """Wait until stdout contains `text`."""
        while text not in self.stdout:
            assert self.state.result is None, f"It ended without printing {text!r}: {self.state.result}"
            await self._change()

    async def result(self) -> wire.Result:
        """Wait for the operation's result, and check the order of its updates."""
        while self.state.result is None:
            await self._change()
        self._check()
        return self.state.result

    async def failure(self) -> wire.FailureKind.ValueType:
        """Wait for the result, and return its kind of failure."""
        return (await self.result()).failure.kind

    async def succeeded(self) -> bytes:
        """Wait for the command, assert that it exited with 0, and return its stdout."""
        result = await self.result()
        assert result.command.WhichOneof("end") == "exit_code", result
        assert result.command.exit_code == 0, (result, self.state.stderr.head)
        return self.stdout

    def _listen(self, update: wire.Update) -> None:
        self.updates.append(update)
        self.state.apply(update)
        self._changed.set()

    async def _change(self) -> None:
        self._changed.clear()
        await asyncio.wait_for(self._changed.wait(), _TIMEOUT_SECONDS)

    def _check(self) -> None:
        reached = {wire.STREAM_STDOUT: self._offsets.stdout, wire.STREAM_STDERR: self._offsets.stderr}
        for update in self.updates:
            assert update.id == self.id, "An update belongs to another operation."
            assert update.HasField("result") == (update is self.updates[-1]), "The result is not last."
            for output in update.output:
                assert output.offset >= reached[output.stream], "Output was delivered twice."
                reached[output.stream] = output.offset + len(output.data)


class _CountedCommand:
    """A command that counts its runs, prints `begun`, and with `waits` goes on only after `release`."""

    def __init__(self, manager: OperationManager, *, waits: bool = False, **fields: Any) -> None:
        self._manager = manager
        self._name = name = f".conformance-{secrets.token_hex(8)}"
        wait = f"until [ -e {name}.go ]; do sleep 0.02; done; " if waits else ""
        self.operation = script(manager, f"echo >> {name}; echo begun; {wait}echo ended", **fields)

    async def release(self) -> None:
        await Watch(self._manager, script(self._manager, f": > {self._name}.go")).succeeded()

    async def runs(self) -> int:
        count = f": >> {self._name}; wc -l < {self._name}; rm -f {self._name} {self._name}.go"
        return int(await Watch(self._manager, script(self._manager, count)).succeeded())


class ManagerConformance:
    """The tests that an `OperationManager` must pass. Subclass it, with a fixture named `manager`."""

    async def test_a_ping_is_done(self, manager: OperationManager) -> None:
        assert (await Watch(manager, operation(manager, ping=wire.Ping())).result()).HasField("done")

    async def test_a_failed_command_is_a_result(self, manager: OperationManager) -> None:
        watch = Watch(manager, script(manager, "echo out; echo err >&2; exit 3"))
        assert (await watch.result()).command.exit_code == 3
        assert (watch.state.stdout.head, watch.state.stderr.head) == (b"out\n", b"err\n")

    async def test_concurrent_operations_get_their_own_results(self, manager: OperationManager) -> None:
        watches = [Watch(manager, script(manager, f"echo {number}")) for number in range(24)]
        assert [int(await watch.succeeded()) for watch in watches] == list(range(24))

    async def test_output_keeps_its_head_and_tail(self, manager: OperationManager) -> None:
        whole = "".join(f"{number}\n" for number in range(1, 100_001)).encode()
        watch = Watch(manager, script(manager, "seq 100000", head=100, tail=200))
        await watch.succeeded()
        kept = watch.state.stdout
        assert (kept.head, kept.tail, kept.size) == (whole[:100], whole[-200:], len(whole))

    async def test_output_may_be_larger_than_a_message(self, manager: OperationManager) -> None:
        watch = Watch(manager, script(manager, "head -c 9000000 /dev/zero", head=16 << 20))
        assert await watch.succeeded() == bytes(9_000_000)

    async def test_a_second_submit_attaches_from_its_offset(self, manager: OperationManager) -> None:
        counted = _CountedCommand(manager, waits=True)
        first = Watch(manager, counted.operation)
        await first.printed(b"begun\n")
        whole = Watch(manager, counted.operation)
        rest = Watch(manager, counted.operation, wire.Offsets(stdout=3))
        await counted.release()
        assert await first.succeeded() == await whole.succeeded() == b"begun\nended\n"
        assert await rest.succeeded() == b"un\nended\n"
        assert await counted.runs() == 1

    async def test_a_result_waits_until_acknowledged_and_then_expires(
        self, manager: OperationManager
    ) -> None:
        counted = _CountedCommand(manager)
        for _ in range(2):
            assert await Watch(manager, counted.operation).succeeded() == b"begun\nended\n"
        manager.acknowledge(counted.operation.id)
        assert await Watch(manager, counted.operation).failure() == wire.FAILURE_KIND_EXPIRED
        assert await counted.runs() == 1

    async def test_a_kept_result_outlasts_its_acknowledgement(self, manager: OperationManager) -> None:
        counted = _CountedCommand(manager, keep_result=True)
        for _ in range(2):
            assert await Watch(manager, counted.operation).succeeded() == b"begun\nended\n"
            manager.acknowledge(counted.operation.id)
        assert await counted.runs() == 1

    async def test_an_early_acknowledgement_is_ignored(self, manager: OperationManager) -> None:
        counted = _CountedCommand(manager, waits=True)
        watch = Watch(manager, counted.operation)
        manager.acknowledge(watch.id)
        await counted.release()
        assert await watch.succeeded() == await Watch(manager, counted.operation).succeeded()
        assert await counted.runs() == 1

    async def test_a_conflict_leaves_the_first_operation_unharmed(self, manager: OperationManager) -> None:
        counted = _CountedCommand(manager, waits=True)
        first = Watch(manager, counted.operation)
        other = Watch(manager, script(manager, "echo other", id=first.id))
        assert await other.failure() == wire.FAILURE_KIND_CONFLICT
        await counted.release()
        assert await first.succeeded() == b"begun\nended\n"
        assert await counted.runs() == 1

    async def test_another_boot_or_version_runs_nothing(self, manager: OperationManager) -> None:
        for fields, kind in (
            ({"boot_id": "another"}, wire.FAILURE_KIND_INTERRUPTED),
            ({"version": OPERATION_VERSION + 1}, wire.FAILURE_KIND_UNSUPPORTED),
            ({"id": ""}, wire.FAILURE_KIND_INVALID),
        ):
            counted = _CountedCommand(manager, waits=False, **fields)
            assert await Watch(manager, counted.operation).failure() == kind
            assert await counted.runs() == 0

    async def test_an_unknown_kind_is_unsupported(self, manager: OperationManager) -> None:
        assert await Watch(manager, operation(manager)).failure() == wire.FAILURE_KIND_UNSUPPORTED

    async def test_cancel_ends_a_command_and_keeps_its_output(self, manager: OperationManager) -> None:
        watch = Watch(manager, script(manager, "echo begun; sleep 600"))
        await watch.printed(b"begun\n")
        manager.cancel(watch.id)
        assert (await watch.result()).command.cancelled
        assert watch.stdout == b"begun\n"

    async def test_cancel_of_an_unknown_or_ended_id_is_ignored(self, manager: OperationManager) -> None:
        echo = script(manager, "echo ok")
        for _ in range(2):
            manager.cancel(echo.id)
            assert await Watch(manager, echo).succeeded() == b"ok\n"

    async def test_an_operation_outlives_a_listener_that_detaches(self, manager: OperationManager) -> None:
        counted = _CountedCommand(manager, waits=True)
        first = Watch(manager, counted.operation)
        await first.printed(b"begun\n")
        first.detach()
        await counted.release()
        assert await Watch(manager, counted.operation).succeeded() == b"begun\nended\n"
        assert (first.stdout, first.state.result) == (b"begun\n", None)
        assert await counted.runs() == 1

    async def test_streams_carry_every_byte_both_ways(self, manager: OperationManager) -> None:
        data = random.Random(0).randbytes(20 << 20)
        watch = Watch(
            manager, script(manager, "cat", input=b"first", streamed_input=True, streamed_output=True)
        )
        feeding = asyncio.create_task(manager.feed(watch.id, pieces(data, 3_000_001)))
        digest = hashlib.sha256()
        async for chunk in manager.fetch(watch.id):
            digest.update(chunk)
        await feeding
        await watch.succeeded()
        assert digest.digest() == hashlib.sha256(b"first" + data).digest()

    async def test_both_streams_can_be_fetched_after_the_result(self, manager: OperationManager) -> None:
        watch = Watch(manager, script(manager, "echo out; echo err >&2", streamed_output=True))
        await watch.succeeded()
        for stream, text in ((wire.STREAM_STDOUT, b"out\n"), (wire.STREAM_STDERR, b"err\n")):
            assert b"".join([chunk async for chunk in manager.fetch(watch.id, stream)]) == text

    async def test_a_refused_operation_has_empty_streams(self, manager: OperationManager) -> None:
        watch = Watch(
            manager, script(manager, "cat", boot_id="another", streamed_input=True, streamed_output=True)
        )
        async with asyncio.timeout(3):
            await manager.feed(watch.id, pieces(b"unwanted"))
            assert [chunk async for chunk in manager.fetch(watch.id)] == []
        assert await watch.failure() == wire.FAILURE_KIND_INTERRUPTED

    async def test_feed_returns_when_its_operation_ends(self, manager: OperationManager) -> None:
        async def one_line_and_then_silence() -> AsyncIterator[bytes]:
            yield b"line\n"
            await asyncio.Future()

        watch = Watch(manager, script(manager, "head -n 1", streamed_input=True))
        await asyncio.wait_for(manager.feed(watch.id, one_line_and_then_silence()), _TIMEOUT_SECONDS)
        assert await watch.succeeded() == b"line\n"

    async def test_a_source_that_fails_is_not_the_end_of_the_input(self, manager: OperationManager) -> None:
        watch = Watch(manager, script(manager, "cat; echo ended", streamed_input=True))

        async def failing() -> AsyncIterator[bytes]:
            yield b"part\n"
            await watch.printed(b"part\n")
            raise LookupError

        (error,) = await asyncio.gather(manager.feed(watch.id, failing()), return_exceptions=True)
        assert isinstance(error, LookupError)
        await Watch(manager, script(manager, "sleep 0.1")).succeeded()
        manager.cancel(watch.id)
        assert (await watch.result()).command.cancelled
        assert watch.stdout == b"part\n"
