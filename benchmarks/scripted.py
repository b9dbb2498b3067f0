"""Runs an agent for some turns with a scripted model, and notes when each request came and went."""

import asyncio
import time
from dataclasses import dataclass
from itertools import pairwise

from harness import Agent
from harness.bench.probes import question
from harness.bench.sampling import expect
from harness.llm.types import Answer, Request, Text
from harness.testing.model import ScriptedModel, Step, bash

NO_WORKSPACE = "/"
"""An agent in a sandbox with this workdir, and no folder of the host's, takes no checkpoints."""


@dataclass(frozen=True, slots=True)
class Exchange:
    asked: float
    asked_cpu: float
    answered: float
    answered_cpu: float


class Driver:
    def __init__(self, prefix: str = "") -> None:
        """`prefix` goes before each turn's command."""
        self.model = ScriptedModel(self._respond)
        self._prefix = prefix
        self._exchanges: list[Exchange] = []
        self._turns = 0
        self._think = 0.0
        self._awaited = ""

    async def drive(self, agent: Agent, turns: int, think: float = 0) -> list[Exchange]:
        """One run, of `turns` commands and a last word."""
        self._exchanges, self._turns, self._think = [], turns, think
        outcome = await agent.run("Go on.")
        expect((outcome.status, outcome.reason, len(self._exchanges)), ("finished", "", turns + 1), "The run")
        return self._exchanges

    async def _respond(self, request: Request) -> Step:
        asked = time.perf_counter(), time.process_time()
        self.model.requests.clear()
        if self._exchanges:
            answer = request.messages[-1].parts[0]
            assert isinstance(answer, Answer)
            assert isinstance(answer.content[0], Text)
            expect(answer.content[0].text.splitlines()[0], self._awaited, "A call's first line")
        script, printed = question()
        self._awaited = printed.decode().strip()
        step = bash(self._prefix + script) if len(self._exchanges) < self._turns else "Done."
        if self._think:
            await asyncio.sleep(self._think)
        self._exchanges.append(Exchange(*asked, time.perf_counter(), time.process_time()))
        return step


def whole_turns(exchanges: list[Exchange]) -> list[float]:
    """From each request to the next, less the first, which no command came before."""
    return [later.asked - earlier.asked for earlier, later in pairwise(exchanges[1:])]
