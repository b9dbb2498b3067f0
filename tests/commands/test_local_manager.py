"""The local manager's bookkeeping, with runners that the tests steer."""

import asyncio
import errno

import pytest

from sandbox_agent.jobs.local import LocalManager, ManagerLimits
from sandbox_agent.shared.channel import WINDOW_BYTES
from sandbox_agent.shared.failure import OperationFailedError
from sandbox_agent.state import OperationState
from sandbox_agent.wire import sandbox_pb2 as wire

DONE = wire.Result(done=wire.Done())


def operation(id="a.1", head=100, tail=100, **fields):
    command = wire.Command(script="x", head_bytes=head, tail_bytes=tail)
    return wire.Operation(**{"version": 1, "id": id, "boot_id": "boot", "command": command, **fields})


class Updates(asyncio.Queue):
    def __init__(self, manager, operation, **options):
        super().__init__()
        self.state = OperationState(operation)
        self.seen = []
        self.detach = manager.submit(operation, self.put_nowait, **options)

    async def next(self):
        self.seen.append(update := await self.get())
        self.state.apply(update)
        return update

    async def result(self):
        while self.state.result is None:
            await self.next()
        return self.state.result

    async def failure(self):
        return (await self.result()).failure.kind


class Steered:
    """A runner that ends when told to."""

    def __init__(self, *, ends=True, prints=b"", **limits):
        self.jobs = asyncio.Queue()
        self.runs = 0
        self.prints = prints
        self.may_end = asyncio.Event()
        if ends:
            self.may_end.set()
        self.manager = LocalManager({"command": self.run}, "boot", ManagerLimits(**limits))

    async def run(self, job):
        self.runs += 1
        self.jobs.put_nowait(job)
        job.started(7)
        job.capture(self.prints)
        await self.may_end.wait()
        return DONE

    async def perform(self, operation):
        result = await Updates(self.manager, operation).result()
        self.manager.acknowledge(operation.id)
        return result


async def test_quick_operation_is_one_update():
    updates = Updates(Steered(prints=b"hi").manager, operation())
    update = await updates.next()
    assert (update.started.pid, update.output[0].data, update.result) == (7, b"hi", DONE)


async def test_second_submission_attaches_from_its_offset():
    steered = Steered(ends=False, prints=b"hello")
    first = Updates(steered.manager, operation())
    await first.next()
    first.detach()
    second = Updates(steered.manager, operation(), offsets=wire.Offsets(stdout=3))
    update = await second.next()
    assert (update.started.pid, update.output[0].offset, update.output[0].data) == (7, 3, b"lo")
    steered.may_end.set()
    assert await second.result() == DONE
    assert (steered.runs, first.empty(), len(second.seen[-1].output)) == (1, True, 0)


async def test_result_waits_until_acknowledged_and_then_expires():
    steered = Steered()
    assert await Updates(steered.manager, operation()).result() == DONE
    assert await steered.perform(operation()) == DONE
    assert (await steered.perform(operation())).failure.kind == wire.FAILURE_KIND_EXPIRED
    assert steered.runs == 1


async def test_conflict_and_early_acknowledgement_leave_the_first_run_unharmed():
    steered = Steered(ends=False)
    first = Updates(steered.manager, operation())
    assert (await steered.perform(operation(input=b"other"))).failure.kind == wire.FAILURE_KIND_CONFLICT
    steered.may_end.set()
    assert await first.result() == DONE
    assert await steered.perform(operation()) == DONE


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"boot_id": "earlier"}, wire.FAILURE_KIND_INTERRUPTED),
        ({"version": 2}, wire.FAILURE_KIND_UNSUPPORTED),
        ({"command": None}, wire.FAILURE_KIND_UNSUPPORTED),
        ({"command": None, "ping": wire.Ping()}, wire.FAILURE_KIND_UNSUPPORTED),
        ({"id": ""}, wire.FAILURE_KIND_INVALID),
        ({"id": "x" * 257}, wire.FAILURE_KIND_INVALID),
    ],
)
async def test_refused_operation_never_runs(fields, kind):
    steered = Steered()
    assert (await steered.perform(operation(**fields))).failure.kind == kind
    assert steered.runs == 0


async def test_kept_results_are_evicted_oldest_first():
    steered = Steered(prints=bytes(40_000), kept_bytes=100_000)
    jobs = [operation(f"job-{number}", head=40_000, keep_result=True) for number in range(3)]
    for job in jobs:
        await steered.perform(job)
    await steered.perform(operation("too big to keep", input=bytes(200_000), keep_result=True))
    again = [(await steered.perform(job)).failure.kind for job in jobs]
    assert (again, steered.runs) == ([wire.FAILURE_KIND_EXPIRED, 0, 0], 4)


async def test_kept_results_leave_the_room_for_output_to_later_commands():
    steered = Steered(prints=bytes(1 << 20), captured_bytes=2 << 20)  # With no folder to spill to.
    for number in range(4):
        updates = Updates(steered.manager, operation(f"job-{number}", head=1 << 20, keep_result=True))
        await updates.result()
        steered.manager.acknowledge(f"job-{number}")
        assert (updates.state.stdout.kept, updates.state.stdout.dropped) == (1 << 20, 0)
    again = Updates(steered.manager, operation("job-0", head=1 << 20, keep_result=True))
    await again.result()
    assert (again.state.stdout.kept, steered.runs) == (1 << 20, 4)


async def test_limits_refuse_until_there_is_room():
    steered = Steered(ends=False, running=1, unacknowledged_bytes=1)
    first = Updates(steered.manager, operation("a.1"))
    assert await Updates(steered.manager, operation("a.2")).failure() == wire.FAILURE_KIND_LIMIT
    steered.may_end.set()
    await first.result()
    assert await Updates(steered.manager, operation("a.3")).failure() == wire.FAILURE_KIND_LIMIT
    steered.manager.acknowledge("a.1")
    assert await steered.perform(operation("a.4")) == DONE


async def test_ids_that_are_remembered_one_by_one_have_a_limit():
    steered = Steered(completed_ids=2)
    for name in ("first", "second"):
        await steered.perform(operation(name))
        steered.manager.acknowledge(name)
    assert await Updates(steered.manager, operation("third")).failure() == wire.FAILURE_KIND_LIMIT
    assert await Updates(steered.manager, operation("first")).failure() == wire.FAILURE_KIND_EXPIRED
    assert await steered.perform(operation("a.1")) == DONE


async def test_cancel_before_the_runner_starts_still_gives_a_result():
    steered = Steered(ends=False)
    changes = []
    steered.manager.on_busy = changes.append
    updates = Updates(steered.manager, operation())
    steered.manager.cancel("a.1")
    assert await updates.failure() == wire.FAILURE_KIND_CANCELLED
    assert changes == [True, False]


@pytest.mark.parametrize(
    ("error", "kind", "number"),
    [
        (
            OperationFailedError(wire.FAILURE_KIND_BAD_CONTENT, "\udcff" * 5000),
            wire.FAILURE_KIND_BAD_CONTENT,
            0,
        ),
        (FileNotFoundError(errno.ENOENT, "gone"), wire.FAILURE_KIND_OS_ERROR, errno.ENOENT),
        (KeyError("fault"), wire.FAILURE_KIND_INTERNAL, 0),
    ],
)
async def test_error_in_a_runner_is_a_failure(error, kind, number):
    async def run(job):
        raise error

    failure = (await Updates(LocalManager({"command": run}, "boot"), operation()).result()).failure
    assert (failure.kind, failure.errno) == (kind, number)
    assert 0 < len(failure.message) <= 2000


async def test_large_output_is_split_into_updates_that_fit():
    data = bytes(range(256)) * (9 << 12)
    updates = Updates(Steered(prints=data).manager, operation(head=5 << 20, tail=3 << 20))
    await updates.result()
    assert max(update.ByteSize() for update in updates.seen) < 4 << 20
    assert (updates.state.stdout.head, updates.state.stdout.tail) == (data[: 5 << 20], data[-3 << 20 :])


async def test_congested_listener_gets_only_what_is_kept_once_it_recovers():
    steered = Steered(ends=False)
    turns = []
    slow = Updates(steered.manager, operation(), pace=turns.append)
    quick = Updates(steered.manager, operation())
    job = await steered.jobs.get()
    for _ in range(3):
        job.capture(bytes(1000))
        await quick.next()
    assert slow.empty()
    (turn,) = turns
    turn()
    assert [(output.offset, len(output.data)) for output in (await slow.next()).output] == [
        (0, 100),
        (2900, 100),
    ]
    await steered.manager.aclose()


async def test_streams_hold_the_writer_up_and_lose_nothing():
    async def copy(job):
        async for chunk in job.input():
            await job.write(chunk)
        return DONE

    sent = 0

    async def chunks():
        nonlocal sent
        for number in range(40):
            sent += 1 << 20
            yield bytes([number]) * (1 << 20)

    manager = LocalManager({"command": copy}, "boot")
    updates = Updates(manager, operation(input=b"first", streamed_input=True, streamed_output=True))
    feeding = asyncio.create_task(manager.feed("a.1", chunks()))
    for _ in range(100):
        await asyncio.sleep(0)
    assert WINDOW_BYTES < sent < 3 * WINDOW_BYTES
    received = b"".join([chunk async for chunk in manager.fetch("a.1")])
    await feeding
    assert received == b"first" + b"".join(bytes([number]) * (1 << 20) for number in range(40))
    assert await updates.result() == DONE


async def test_feed_from_a_silent_source_returns_when_the_operation_ends():
    async def silent():
        await asyncio.Event().wait()
        yield b""

    manager = Steered().manager
    updates = Updates(manager, operation(streamed_input=True))
    await manager.feed("a.1", silent())
    assert await updates.result() == DONE


async def test_find_waits_for_a_submission_that_it_overtook():
    manager = Steered().manager
    assert await manager.find("a.1", wait_seconds=0.001) is None
    finding = asyncio.create_task(manager.find("a.1", wait_seconds=60))
    await asyncio.sleep(0)
    Updates(manager, operation())
    assert (await finding).operation == operation()
