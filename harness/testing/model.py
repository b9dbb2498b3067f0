"""A model that says what a script tells it to."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Literal
from uuid import uuid4

import anyio.lowlevel
from pydantic import JsonValue

from harness.llm.adapter import Billed, Delta, ModelInfo, Prices, Progress, Retry
from harness.llm.errors import ModelError
from harness.llm.types import AssistantMessage, Call, Request, Response, Text, Thinking, Usage


@dataclass(frozen=True, slots=True)
class Reply:
    parts: tuple[Text | Thinking | Call, ...]
    stop: Literal["finished", "length", "refusal"] = "finished"
    usage: Usage | None = None
    cost: float | None = None


Step = Reply | Call | str | Billed | Exception
"""One turn of a script. A call or a string is a reply of that alone, and an exception is raised.

A `Billed` is an attempt that was paid for and failed. It is reported with a `Retry`, and the script is asked
again for the same request.
"""

Script = Iterable[Step] | Callable[[Request], Step | Awaitable[Step]]
"""The steps in order, or a function that picks one for each request."""


def reply(
    *parts: str | Text | Thinking | Call,
    stop: Literal["finished", "length", "refusal"] = "finished",
    usage: Usage | None = None,
    cost: float | None = None,
) -> Reply:
    """For example, `reply("Both at once.", bash("make"), call("ViewImage", path="a.png"))`."""
    return Reply(tuple(Text(text=p) if isinstance(p, str) else p for p in parts), stop, usage, cost)


def call(tool: str, /, **arguments: JsonValue) -> Call:
    """A well-formed call with an id of its own. For a faulty one, make a `Call` yourself."""
    return Call(id=f"call_{uuid4().hex[:16]}", name=tool, arguments=json.dumps(arguments))


def bash(command: str, **arguments: JsonValue) -> Call:
    return call("Bash", command=command, **arguments)


def stream_pieces(text: str) -> list[str]:
    """Cut text as a stream would."""
    return re.findall(r"\s*\S+|\s+", text)


class ScriptPlayer:
    """Plays a script, and keeps the requests that it was asked."""

    def __init__(self, script: Script) -> None:
        self.requests: list[Request] = []
        self._script = script if callable(script) else iter(script)

    async def play(self, request: Request) -> Reply | Billed:
        self.requests.append(request)
        if callable(self._script):
            chosen = self._script(request)
            step = await chosen if inspect.isawaitable(chosen) else chosen
        else:
            step = next(
                self._script, ModelError(f"The script has no reply for request {len(self.requests)}.")
            )
        if isinstance(step, Exception):
            raise step
        return step if isinstance(step, Reply | Billed) else reply(step)


class ScriptedModel:
    """A `ModelAdapter` with no provider behind it. `requests` holds all that it was sent."""

    def __init__(
        self,
        script: Script,
        *,
        name: str = "scripted:model",
        context_window: int | None = None,
        sees_images: bool = True,
        cost: float | None = None,
        prices: Prices | None = None,
    ) -> None:
        """A step that names no cost of its own costs `cost`, or else its usage at `prices`."""
        priced = cost is not None or prices is not None
        self.info = ModelInfo(name, context_window, sees_images, priced, prices)
        self._cost = cost
        self._player = ScriptPlayer(script)
        self.requests = self._player.requests

    async def complete(self, request: Request, progress: Progress) -> Response:
        await anyio.lowlevel.checkpoint()
        while isinstance(said := await self._player.play(request), Billed):
            progress(Billed(said.usage, self._cost_of(said)))
            progress(Retry("The script failed this attempt.", 0))
            await anyio.lowlevel.checkpoint()
        for part in said.parts:
            if not isinstance(part, Call):
                for piece in stream_pieces(part.text):
                    progress(Delta(part.kind, piece))
        return Response(
            message=AssistantMessage(parts=said.parts, model=self.info.name),
            stop=said.stop,
            usage=said.usage or Usage(),
            cost=self._cost_of(said),
        )

    def _cost_of(self, step: Reply | Billed) -> float | None:
        cost = self._cost if step.cost is None else step.cost
        if cost is None and self.info.prices:
            return self.info.prices.cost(step.usage or Usage())
        return cost

    async def aclose(self) -> None:
        """There is nothing to close."""
