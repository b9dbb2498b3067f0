"""`ScriptedModel`, a model adapter for tests that plays a script, and the helpers to write one."""

import inspect
import json
import re
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from uuid import uuid4

import anyio.lowlevel
from pydantic import JsonValue

from harness.llm.adapter import BilledAttempt, Delta, ModelInfo, Prices, Progress, Retry
from harness.llm.errors import ModelError
from harness.llm.types import AssistantMessage, Call, Request, Response, StopReason, Text, Thinking, Usage


@dataclass(frozen=True, slots=True)
class Reply:
    """One scripted response. Make it with `reply`."""

    parts: tuple[Text | Thinking | Call, ...]
    stop: StopReason = "finished"
    usage: Usage | None = None
    cost: float | None = None


Step = Reply | Call | str | BilledAttempt | Exception
"""One turn of a script. A call or a string is a reply of that alone, and an exception is raised.

A `BilledAttempt` is an attempt that was paid for and failed. It is reported with a `Retry`, and the script
is asked again for the same request.
"""

Script = Iterable[Step] | Callable[[Request], Step | Awaitable[Step]]
"""The steps in order, or a function that picks one for each request."""


def reply(
    *parts: str | Text | Thinking | Call,
    stop: StopReason = "finished",
    usage: Usage | None = None,
    cost: float | None = None,
) -> Reply:
    """Make a response of several parts, such as `reply("Both at once.", bash("make"), bash("ls"))`.

    Args:
        parts: Its text, thinking and calls. A string is text.
        stop: Why it ends.
        usage: The token counts to report.
        cost: Its cost in US dollars.
    """
    return Reply(tuple(Text(text=p) if isinstance(p, str) else p for p in parts), stop, usage, cost)


def call(tool: str, /, **arguments: JsonValue) -> Call:
    """Make a well-formed call of `tool` with a unique id. For a malformed one, make a `Call` yourself."""
    return Call(id=f"call_{uuid4().hex[:16]}", name=tool, arguments=json.dumps(arguments))


def bash(command: str, **arguments: JsonValue) -> Call:
    """Make a call of the Bash tool. `arguments` may give its `timeout` and `wait`."""
    return call("Bash", command=command, **arguments)


def stream_pieces(text: str) -> list[str]:
    """Split text into words, as a stream would deliver it."""
    return re.findall(r"\s*\S+|\s+", text)


class ScriptPlayer:
    """Steps through a script, and records the requests in `requests`."""

    def __init__(self, script: Script) -> None:
        self.requests: list[Request] = []
        self._script = script if callable(script) else iter(script)

    async def play(self, request: Request) -> Reply | BilledAttempt:
        """Return the script's next step for this request, or raise it if it is an exception."""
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
        return step if isinstance(step, Reply | BilledAttempt) else reply(step)


class ScriptedModel:
    """A `ModelAdapter` that plays a script in place of calling a provider.

    Args:
        script: The steps in order, or a function (plain or async) from each request to a step.
        name: The model's name, as WIRE:NAME.
        context_window: The window to report, in tokens.
        sees_images: Whether to report that it takes pictures.
        cost: The cost in US dollars of each step that names none of its own.
        prices: Without `cost`, a step costs its usage at these rates.

    Attributes:
        requests: Every request that it was sent, in order.
    """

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
        priced = cost is not None or prices is not None
        self.info = ModelInfo(name, context_window, sees_images, priced, prices)
        self._cost = cost
        self._player = ScriptPlayer(script)
        self.requests = self._player.requests

    async def complete(self, request: Request, progress: Progress) -> Response:
        """Return the script's next reply. Raises `ModelError` if the script has run out."""
        await anyio.lowlevel.checkpoint()
        while isinstance(said := await self._player.play(request), BilledAttempt):
            progress(BilledAttempt(said.usage, self._cost_of(said)))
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

    def _cost_of(self, step: Reply | BilledAttempt) -> float | None:
        cost = self._cost if step.cost is None else step.cost
        if cost is None and self.info.prices:
            return self.info.prices.cost(step.usage or Usage())
        return cost

    async def aclose(self) -> None:
        """Do nothing: there is no connection to close."""
