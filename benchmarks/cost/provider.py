"""A Messages server that plays the steps to any agent, and keeps the bill and a simulated clock."""

import asyncio
import json
import re
from collections.abc import Sequence
from contextlib import suppress

from benchmarks.cost import cache
from benchmarks.cost.script import Step, prose
from harness.bench.sampling import expect
from harness.llm.estimate import leaves
from harness.llm.types import Answer, Call, Message, Request, Text, Usage
from harness.testing.model import Reply, call, reply
from harness.testing.servers import MessagesServer
from harness.testing.servers.rules import Json
from harness.testing.servers.server import ScriptedTurn

_FIRST_TOKEN_SECONDS = 2
_TOKENS_A_SECOND = 60
_CHARACTERS_A_WORD = 6
_STALL_SECONDS = 10
"""Real seconds with no request, after which the agent is taken to be waiting for its summary."""
_SHOWN_BY_EVERY_AGENT = 9000
"""Characters of an output."""


class PricingServer(MessagesServer):
    """Answers a turn at once, and moves the clock on. A summary is held until the clock reaches its end."""

    def __init__(self, steps: Sequence[Step]) -> None:
        super().__init__(self._respond, name=cache.MODEL)
        self.dollars = 0.0
        self.waited = 0.0
        """Simulated seconds in which a summary was being written and no turn went on."""
        self.fetches = self.summaries = self.largest_request = 0
        self.finished = False
        self._steps = list(reversed(steps))
        self._cache = cache.PromptCache()
        self._now = 0.0
        self._clock_moved = asyncio.Event()
        self._awaited: Step | None = None
        self._calls: dict[str, str] = {}
        """The id of the last call for each output, by its heading."""

    def whole(self, turn: ScriptedTurn) -> Json:
        content = [
            {"type": "tool_use", "id": part.id, "name": part.name, "input": json.loads(part.arguments)}
            if isinstance(part, Call)
            else {"type": "text", "text": part.text}
            for part in turn.message.parts
        ]
        message: Json = next(self.events(turn))["message"]
        return {**message, "content": content, "stop_reason": "tool_use"}

    async def _respond(self, request: Request) -> Reply:
        self.requests.clear()
        usage = self._cache.use(self.last_body, self._now)
        self.largest_request = max(self.largest_request, usage.input_tokens)
        if not request.tools:
            return await self._summarise(request, usage)
        said, command_seconds = self._next_reply(request)
        said, seconds = self._charge(said, usage)
        self._now += seconds + command_seconds
        self._clock_moved.set()
        return said

    def _charge(self, said: Reply, usage: Usage) -> tuple[Reply, float]:
        """The reply with its usage, and how long it takes to write."""
        output = sum(cache.tokens(p.arguments if isinstance(p, Call) else p.text) for p in said.parts)
        usage = usage.model_copy(update={"output_tokens": output})
        self.dollars += cache.PRICES.cost(usage)
        return reply(*said.parts, usage=usage), _FIRST_TOKEN_SECONDS + output / _TOKENS_A_SECOND

    async def _summarise(self, request: Request, usage: Usage) -> Reply:
        """The summary is as long as it may be, and is paid for in full even if it is never used."""
        self.summaries += 1
        (words,) = re.findall(r"at most (\d+) words", request.system)
        said, seconds = self._charge(reply(prose(int(words) * _CHARACTERS_A_WORD)), usage)
        due = self._now + seconds
        with suppress(TimeoutError):
            while self._now < due:
                self._clock_moved.clear()
                await asyncio.wait_for(self._clock_moved.wait(), _STALL_SECONDS)
        self.waited += max(0, due - self._now)
        self._now = max(self._now, due)
        return said

    def _next_reply(self, request: Request) -> tuple[Reply, float]:
        if step := self._awaited:
            answer = _text(request.messages[-1:])
            arrived = step.heading in answer and len(answer) >= 0.9 * min(step.size, _SHOWN_BY_EVERY_AGENT)
            expect(arrived, True, f"Whether the output of {step.heading} came")
        bash = next(tool.name for tool in request.tools if tool.name.lower() == "bash")
        if not self._steps:
            self.finished = True
            # mini-swe-agent ends only through this command.
            submit = call(bash, command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")
            return reply(submit if bash == "bash" else "Done."), 0
        needed = self._steps[-1].needs
        if needed is None or needed.heading in _text(request.messages):
            step = self._steps.pop()
            says, made = step.says, call(bash, command=step.command)
        else:
            self.fetches += 1
            step, says = needed, "I need to see that output again."
            made = self._read_again(request, step) or call(bash, command=step.command)
        self._awaited, self._calls[step.heading] = step, made.id
        return reply(says, made), step.seconds if made.name == bash else 0

    def _read_again(self, request: Request, step: Step) -> Call | None:
        """The call that the note in the output's place asks for. None if a summary has taken the note too."""
        for part in (part for message in request.messages for part in message.parts):
            if isinstance(part, Answer) and part.call_id == self._calls[step.heading]:
                text = "".join(piece.text for piece in part.content if isinstance(piece, Text))
                if note := re.search(r"(\w+)\(number=(\d+)\)", text):
                    return call(note[1], number=int(note[2]))
        return None


def _text(messages: Sequence[Message]) -> str:
    return "\n".join(leaf.text for leaf in leaves(messages) if isinstance(leaf, Text))
