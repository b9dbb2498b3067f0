"""A model's provider in the simulation. It fails, is slow, charges for every attempt, and keeps the books."""

import asyncio
import json
import re

from harness.llm.adapter import BilledAttempt, ModelInfo, Prices, Retry
from harness.llm.errors import ContextOverflowError, HistoryRefusedError, ModelError
from harness.llm.estimate import leaves, message_tokens
from harness.llm.types import AssistantMessage, Call, Response, Text, Thinking, Usage

# Reading is dear, so that a few dozen turns are enough for shrinking to pay.
PRICES = Prices(input=3e-6, cache_write=3.75e-6, cache_read=2e-6, output=1e-6, cache_lifetime=30)
NOTE = re.compile(r"ReadOutput\(number=(\d+)\)")


class Provider:
    def __init__(self, world, calls, window):
        self._world = world
        self._random = world.random
        self.info = ModelInfo("simulated:model", window, priced=True, prices=PRICES)
        self.calls_left = calls
        self.paid = 0.0
        self.paid_at_each_attempt = []
        """What had been paid as each attempt began, with the number of the host's life."""
        self.summaries_in_flight = self.turns_beside_a_summary = 0

    async def complete(self, request, progress):
        world = self._world
        if world.host.dead:
            raise asyncio.CancelledError
        if request.tools:
            world.requests.append((request, len(world.history)))
            self.turns_beside_a_summary += self.summaries_in_flight
        self.summaries_in_flight += not request.tools
        try:
            while True:
                usage = await self._attempt(request, progress)
                if not world.chance(world.mishap * 3):
                    break
                progress(BilledAttempt(usage, self._charge(usage)))
                delay = self._random.choice([0, 0.5, 5])
                progress(Retry("It broke off.", delay))
                await asyncio.sleep(delay)
        finally:
            self.summaries_in_flight -= not request.tools
        parts, stop = (self._reply(request) if request.tools else [Text(text="A summary.")]), "finished"
        if world.chance(world.mishap):
            world.model_failed = True
            faults = [ModelError("Down."), ContextOverflowError("Too long."), HistoryRefusedError("No.")]
            if fault := self._random.choice([*faults, None, None]):
                progress(BilledAttempt(usage, self._charge(usage)))
                raise fault
            parts, stop = [], self._random.choice(["finished", "length"])
        message = AssistantMessage(parts=tuple(parts), model=self.info.name)
        return Response(message=message, stop=stop, usage=usage, cost=self._charge(usage))

    async def _attempt(self, request, progress):
        self.paid_at_each_attempt.append((self._world.lives, self.paid))
        usage = Usage(input_tokens=message_tokens(request.messages), output_tokens=20)
        try:
            await self._world.host.step()
            await asyncio.sleep(0)
            await self._world.host.step(*([0, 0.01, 1] if request.tools else [0, 1, 10, 100]))
        except asyncio.CancelledError:
            progress(BilledAttempt(usage, self._charge(usage)))
            raise
        return usage

    def _charge(self, usage):
        self.paid += PRICES.cost(usage)
        return PRICES.cost(usage)

    def _reply(self, request):
        fewest = 0 if self._world.runs and not self._world.long else 1
        count = min(self.calls_left, self._random.randint(fewest, 3))
        self.calls_left -= count
        calls = [self._call(number) for number in range(count)]
        texts = (leaf.text for leaf in leaves(request.messages) if isinstance(leaf, Text))
        if calls and (numbers := NOTE.findall("".join(texts))) and self._world.chance(0.3):
            arguments = json.dumps({"number": int(self._random.choice(numbers))})
            calls.append(Call(id="read", name="ReadOutput", arguments=arguments))
        thought = Thinking(text=f"After {len(self._world.history)} items.")
        return [
            thought,
            Text(text="Working. " * (self._random.choice([1, 200]) if self._world.long else 1)),
            *calls,
        ]

    def _call(self, number):
        arguments = {"command": f"job-{len(self._world.requests)}-{number}"}
        tool = self._random.choice(["Bash", "Bash", "Bash", "Pair", "Notify", "Unknown"])
        if tool == "Bash":
            arguments["wait"] = self._random.choice([0, 1, 30])
        call_id = self._random.choice(["", "same", "functions.Bash:0", arguments["command"]])
        return Call(id=call_id, name=tool, arguments=json.dumps(arguments))
