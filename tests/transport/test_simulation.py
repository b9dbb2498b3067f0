"""The proxy's logic against the real local manager, under a virtual clock."""

import asyncio
import random
from collections import Counter

import pytest

from harness.proxy import SandboxGoneError
from harness.testing.managers import Watch, operation, script
from sandbox_agent.jobs.local import LocalManager
from sandbox_agent.wire import sandbox_pb2 as wire
from tests.transport.clock import run_virtually
from tests.transport.link import Link


class Sandbox:
    """A script here is a count of lines, which are printed slowly."""

    def __init__(self):
        self.runs = Counter()
        self.boots = []

    def boot(self):
        self.boots.append(LocalManager({"command": self._command}, f"boot-{len(self.boots)}"))
        return self.boots[-1]

    async def _command(self, job):
        self.runs[job.operation.id] += 1
        job.started(7)
        for line in lines(int(job.operation.command.script)):
            job.capture(line)
            await asyncio.sleep(0.03)
        size = job.captured[wire.STREAM_STDOUT].size
        return wire.Result(command=wire.CommandResult(exit_code=0, stdout_bytes=size))


def lines(count):
    return (b"line %d\n" % number for number in range(count))


def steady_link(sandbox=None):
    return Link((sandbox or Sandbox()).boot(), random.Random(0))


async def schedule(seed):
    chance, sandbox = random.Random(seed), Sandbox()
    link = Link(sandbox.boot(), chance, drop=chance.uniform(0, 0.3), repeat=chance.uniform(0, 0.3))
    ledger = link.ledger

    async def call():
        await asyncio.sleep(chance.uniform(0, 1))
        is_cancelled = chance.random() < 0.2
        count = 100_000 if is_cancelled else chance.randrange(12)
        head, tail = chance.choice([(1000, 0), (10, 15), (0, 9)])
        command = script(ledger, str(count), head=head, tail=tail)
        watches = []
        for _ in range(chance.randint(1, 2)):
            watches.append(Watch(ledger, command))
            await asyncio.sleep(chance.choice([0, 0.02, 0.2]))
        if is_cancelled:
            ledger.cancel(command.id)
        for watch in watches:
            failure = await watch.failure()
            assert sum(update.HasField("started") for update in watch.updates) <= 1
            if failure == wire.FAILURE_KIND_INTERRUPTED:
                assert command.boot_id != link.manager.boot_id
            elif is_cancelled:
                assert failure == wire.FAILURE_KIND_CANCELLED
            else:
                whole, kept = b"".join(lines(count)), watch.state.stdout
                assert (failure, sandbox.runs[command.id], kept.size) == (0, 1, len(whole))
                assert (kept.head, kept.tail) == (whole[:head], whole[head:][-tail:] if tail else b"")
        ledger.acknowledge(command.id)
        return command

    async def restart():
        await asyncio.sleep(chance.uniform(0, 1))
        if chance.random() < 0.3:
            link.restart(sandbox.boot())

    ledger.set_lease(77)
    *commands, _ = await asyncio.gather(*(call() for _ in range(8)), restart())
    await asyncio.sleep(5)
    link.drop = 0
    await asyncio.sleep(5)
    assert set(sandbox.runs.values()) <= {1}
    assert [command for command in commands if await link.manager.find(command.id)] == []
    assert set(link.leases) == {77}
    link.close()
    for manager in sandbox.boots:
        await manager.aclose()
    return link.cuts


@pytest.mark.parametrize("seeds", [range(200), pytest.param(range(200, 2000), marks=pytest.mark.slow)])
def test_nothing_runs_twice_and_no_order_or_output_is_lost(seeds):
    cuts = 0
    for seed in seeds:
        try:
            cuts += run_virtually(schedule(seed))
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    assert cuts > 3 * len(seeds)


def test_acknowledgements_share_the_next_message_and_the_last_goes_alone():
    async def main():
        link = steady_link()
        for _ in range(100):
            watch = Watch(link.ledger, script(link.ledger, "0"))
            await watch.succeeded()
            link.ledger.acknowledge(watch.id)
            await asyncio.sleep(0.001)
        assert len(link.requests) == 100
        await asyncio.sleep(0.05)
        assert len(link.requests) == 101
        assert await link.manager.find(watch.id) is None

    run_virtually(main())


def test_a_new_boot_interrupts_old_work_takes_new_work_and_gets_the_lease():
    async def main():
        sandbox = Sandbox()
        link = steady_link(sandbox)
        link.ledger.set_lease(9)
        watch = Watch(link.ledger, script(link.ledger, "1000"))
        await watch.printed(b"line 1\n")
        link.restart(sandbox.boot())
        assert await watch.failure() == wire.FAILURE_KIND_INTERRUPTED
        assert await Watch(link.ledger, script(link.ledger, "1")).succeeded() == b"line 0\n"
        assert (link.ledger.boot_id, link.leases, sandbox.runs[watch.id]) == ("boot-1", [9, 9], 1)

    run_virtually(main())


def test_once_the_sandbox_is_gone_all_is_interrupted_with_the_reason():
    async def main():
        link = steady_link()
        before = Watch(link.ledger, script(link.ledger, "1000"))
        await before.printed(b"line 1\n")
        link.ledger.fail(SandboxGoneError("It was removed."))
        for watch in (before, Watch(link.ledger, script(link.ledger, "1"))):
            failure = (await watch.result()).failure
            assert (failure.kind, failure.message) == (wire.FAILURE_KIND_INTERRUPTED, "It was removed.")

    run_virtually(main())


def test_what_the_agent_cannot_take_is_refused_without_being_sent():
    async def main():
        link = steady_link()
        unknown = Watch(link.ledger, operation(link.ledger, view_image=wire.ViewImage(path="x")))
        huge = Watch(link.ledger, script(link.ledger, "1", input=bytes(4 << 20)))
        assert await unknown.failure() == wire.FAILURE_KIND_UNSUPPORTED
        assert await huge.failure() == wire.FAILURE_KIND_LIMIT
        await asyncio.sleep(1)
        assert link.requests == []

    run_virtually(main())


def test_large_orders_are_spread_over_messages_that_fit():
    async def main():
        link = steady_link()
        watches = [Watch(link.ledger, script(link.ledger, "1", input=bytes(1 << 20))) for _ in range(9)]
        for watch in watches:
            await watch.succeeded()
        assert [request.ByteSize() >> 20 for request in link.requests] == [3, 3, 3]

    run_virtually(main())
