"""The real coordinator, proxy ledger and local manager, in a world where anything may fail at any moment.

A *boundary* is the instant before or after a commit, a message on the wire, or a model's request. A
schedule is a seed, which decides all that the model, the user, the network and the sandbox do, and the
boundary at which the host crashes. Only the model and the processes in the sandbox are stand-ins.
"""

import asyncio
import random
from collections import Counter

from harness.context.builder import StandardBuilder
from harness.coordinator.coordinator import Coordinator
from harness.coordinator.decision import Budget
from harness.coordinator.inbox import Inbox
from harness.coordinator.interfaces import NoWorkspace
from harness.coordinator.journal import Journal
from harness.coordinator.requester import ModelRequester
from harness.session.inputs import CancelCall, Say, Stop
from harness.session.items import Attached, Billed, ContextReset, Framed, Responded
from harness.session.memory import MemoryStore
from harness.session.summary import Summary
from harness.tools import Bash, Parameters, Plan, Tool, ToolRegistry, command_output, text_output
from sandbox_agent.jobs.local import LocalManager
from sandbox_agent.wire import sandbox_pb2 as wire
from tests.simulation.provider import Provider
from tests.transport.link import Link

SESSION = "simulated"


class PairArguments(Parameters):
    command: str


class Pair(Tool[PairArguments]):
    """One call, two operations."""

    name, description, parameters = "Pair", "Runs two commands.", PairArguments

    def plan(self, arguments):
        commands = [wire.Command(script=arguments.command + half, head_bytes=9999) for half in "ab"]
        return Plan(arguments.command, [wire.Operation(command=command) for command in commands], wait=1)

    def report(self, arguments, states):
        return text_output("\n".join(command_output(state).content[0].text for state in states))


TOOLS = ToolRegistry([Bash(), Pair()])


class World:
    def __init__(self, seed, crash_at=None, long=False, cap=None):
        """A `long` session has enough turns and output to shrink. With a `cap` on cost, no host crashes."""
        self.random = random.Random(seed)
        self.crash_at = crash_at
        self.long = long
        self.cap = cap
        self.mishap = self.random.choice([0.02, 0.1] if cap else [0, 0, 0.02, 0.1])
        self.store = MemoryStore()
        self.history = []
        self.boundaries = self.crashes = self.lives = 0
        self.boundaries_of_resets = []
        self.paid_before_life = {}
        self.runs = Counter()
        self.uncommitted_runs = []
        self.requests = []
        """Each with the length that the history had when it was sent."""
        self.model_failed = False
        self.said = []
        self.ended_boots = set()
        self.managers = []
        self.host = None
        window = self.random.choice([None, None, 9000, 20_000]) if long else None
        self.model = Provider(self, 70 if long else self.random.randint(1, 5), window)
        self._boot()

    async def play(self):
        framed = Framed(at=0, model=self.model.info.name, system="Work.", tools=TOOLS.schemas)
        await self.store.create(SESSION, folder="", items=[framed], summary=Summary())
        self.history.append(framed)
        await self._say()
        user = asyncio.create_task(self._meddle())
        for _ in range(200):
            settled = user.done()
            self.host = Host(self)
            self.lives += 1
            self.paid_before_life[self.lives] = self.model.paid
            if await self.host.live() == "finished" and settled:
                break
            if user.done() or self.chance(0.7):
                await asyncio.sleep(self.random.choice([0, 0.5, 40]))
            else:
                await user
        else:
            raise AssertionError("The session never finished.")
        await user
        self.left_running = self.managers[-1].busy
        for manager in self.managers:
            await manager.aclose()
        return self

    def chance(self, probability):
        return self.random.random() < probability

    def boundary(self):
        self.boundaries += 1
        if self.boundaries == self.crash_at or (
            self.crashes < 3 and not self.cap and self.chance(self.mishap / 10)
        ):
            self.crashes += 1
            self.host.crash()

    def _boot(self):
        self.managers.append(LocalManager({"command": self._run}, f"boot-{len(self.managers)}"))

    async def _run(self, job):
        name = job.operation.command.script
        self.runs[name] += 1
        stored = (s.operations for item in self.history if isinstance(item, Responded) for s in item.statuses)
        if not any(wire.Operation.FromString(data) == job.operation for each in stored for data in each):
            self.uncommitted_runs.append(name)
        job.started(pid=7)
        if self.long:
            job.capture(f"{name} says so.\n".encode() * self.random.choice([0, 40, 300]))
        job.capture(f"began:{name};".encode())
        await asyncio.sleep(self.random.choice([0, 0, 0.02, 0.5, 3, 60]))
        job.capture(f"ended:{name};".encode())
        size = job.captured[wire.STREAM_STDOUT].size
        return wire.Result(command=wire.CommandResult(exit_code=0, stdout_bytes=size))

    async def _say(self):
        self.said.append(Say(id=f"say-{len(self.said)}", text=f"message-{len(self.said)};"))
        await self.store.post(SESSION, self.said[-1])

    async def _meddle(self):
        pace, most = (20, 15) if self.long else (1, 4)
        for number in range(self.random.randint(0, most)):
            await asyncio.sleep(self.random.choice([0.03, 1, 5]) * self.random.random() * pace)
            match self.random.choice(["say", "say", "repeat", "stop", "cancel", "restart", "cut"]):
                case "say":
                    await self._say()
                case "repeat":
                    await self.store.post(SESSION, self.random.choice(self.said))
                    self.host.redeliver(self.random.choice(self.said))
                case "stop":
                    await self.store.post(
                        SESSION, Stop(id=str(number), when=self.random.choice(["now", "idle"]))
                    )
                case "cancel":
                    call_id = self.random.choice(["same", "call_1_1", "job-1-0"])
                    await self.store.post(SESSION, CancelCall(id=str(number), call_id=call_id))
                case "restart":
                    self.ended_boots.add(self.managers[-1].boot_id)
                    self._boot()
                    self.host.link.restart(self.managers[-1])
                case "cut":
                    self.host.link.cut()


class Host:
    """One life of the host's process. After a crash, nothing that it does has any effect."""

    def __init__(self, world):
        self._world = world
        self._loop = asyncio.get_running_loop()
        self._inbox = None
        self.dead = False
        self.link = _WatchedLink(world, self)

    async def live(self):
        async with self._world.store.write(SESSION) as self._writer:
            self._task = asyncio.create_task(self._run())
            await asyncio.wait([self._task])
        status = None if self.dead else self._task.result().status
        self.dead = True
        self.link.close()
        return status

    def crash(self):
        if not self.dead:
            self.dead = True
            self.link.close()
            self._task.cancel()

    def redeliver(self, arrival):
        if self._inbox:
            self._inbox.offer(arrival)

    async def append(self, items, summary):
        world = self._world
        await asyncio.sleep(world.random.choice([0, 0.001, 0.02]))
        world.boundary()
        await asyncio.sleep(0)
        await self._writer.append(items, summary)
        world.history += items
        if any(isinstance(item, ContextReset | Billed) for item in items):
            world.boundaries_of_resets += [world.boundaries, world.boundaries + 1]
        world.boundary()
        await asyncio.sleep(0)

    async def mail(self, start, *, wait=False):
        return await self._writer.mail(start, wait=wait)

    async def _run(self):
        clock, ledger = self._loop.time, self.link.ledger
        journal = Journal(self, await self._world.store.read(SESSION), lambda event: None, clock)
        self._inbox = Inbox(journal)
        await self._inbox.catch_up()

        async def recover():
            journal.record(Attached(at=clock(), sandbox_id="box", boot_id=ledger.boot_id, ticket=None))
            return ledger, "[The sandbox was restarted.]"

        if journal.state.sandbox is None:
            await recover()
        return await Coordinator(
            journal=journal,
            inbox=self._inbox,
            requester=ModelRequester(self._world.model, StandardBuilder(), SESSION, journal.observer, clock),
            tools=TOOLS,
            operations=ledger,
            recover=recover,
            budget=Budget(cost=self._world.cap),
            workspace=_SlowCheckpoints(self._world.random),
        ).run()


class _SlowCheckpoints(NoWorkspace):
    """Holds a response for a while, during which the user may make it void."""

    def __init__(self, random):
        self._random = random

    async def before_calls(self):
        await asyncio.sleep(self._random.choice([0, 0, 2]))


class _WatchedLink(Link):
    """Each message that leaves or reaches the host has a boundary on either side."""

    def __init__(self, world, host):
        super().__init__(world.managers[-1], world.random, drop=world.mishap, repeat=world.mishap * 2)
        take, receive = self.ledger.take, self.ledger.receive

        def boundary():
            if not host.dead:
                world.boundary()

        def watched_take():
            if request := take():
                boundary()
                asyncio.get_running_loop().call_soon(boundary)
            return None if host.dead else request

        def watched_receive(response):
            boundary()
            if not host.dead:
                receive(response)
                boundary()

        self.ledger.take, self.ledger.receive = watched_take, watched_receive
        self._connection.up._receive = watched_receive
