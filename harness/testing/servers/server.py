"""The base class of the test model servers: validates a request, plays the script, and counts tokens."""

import json
import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import ClassVar

from pydantic_core import from_json

from harness.llm.adapter import BilledAttempt
from harness.llm.errors import ContextOverflowError, ModelAccessError, ModelError
from harness.llm.types import (
    AssistantMessage,
    AssistantPart,
    Message,
    Request,
    StopReason,
    ToolSchema,
    Usage,
    UserMessage,
    UserPart,
)
from harness.testing.model import Reply, Script, ScriptPlayer
from harness.testing.servers.faults import CutStream, HttpFault, StalledStream, StreamFault
from harness.testing.servers.http import HttpResponse, HttpServer
from harness.testing.servers.rules import Json, Prefix, require, require_name, sign, tokens


@dataclass(frozen=True, slots=True)
class ScriptedTurn:
    """A scripted reply, with all that a server needs to encode it."""

    message: AssistantMessage
    stop: StopReason
    usage: Usage
    digest: str
    """Of the request, to sign thinking with."""
    body: Json


class ModelServer(HttpServer):
    """An HTTP server that plays a script, as `ScriptedModel` does, in one provider's wire format.

    The script sees each valid request, turned back into a `Request`. It may also yield the faults in
    `faults`, a `ContextOverflowError` or a `ModelAccessError`. A token is four characters.

    Args:
        script: The steps in order, or a function (plain or async) from each request to a step.
        name: The model's name. `model` is WIRE:NAME, to give to a client.
        key: If given, a request without it gets a 401 that quotes what it had, as real servers do.
        context_window: If given, a larger request gets the provider's overflow error.
        sees_images: If false, a request with a picture is refused.
    """

    wire: ClassVar[str]
    path: ClassVar[str]
    overflow_message: ClassVar[str]
    """The provider's error for a request of `size` tokens that exceeds `window`, as a format string."""
    schema_field: ClassVar[str] = "parameters"
    """The field of a tool that holds its JSON Schema."""
    most_bytes: ClassVar[int] = 50_000_000
    most_pictures: ClassVar[int] = 500

    def __init__(
        self,
        script: Script,
        *,
        name: str = "test-model",
        key: str | None = None,
        context_window: int | None = None,
        sees_images: bool = True,
    ) -> None:
        super().__init__()
        self.model = f"{self.wire}:{name}"
        self._player = ScriptPlayer(script)
        self.requests = self._player.requests
        """The requests that reached the script."""
        self.refusals: list[str] = []
        """Why each request that broke a rule was refused. An overflow is not among them."""
        self.last_body: Json = {}
        self._key = key
        self._window = context_window
        self._sees_images = sees_images
        self._cached: set[str] = set()
        self._own_ids: set[str] = set()
        self._last: list[tuple[list[Json], Message, Prefix]] = []
        self._last_head = ""

    @property
    def url(self) -> str:
        """The base URL to give a client."""
        return f"http://127.0.0.1:{self.port}/v1"

    @abstractmethod
    def head(self, body: Json) -> tuple[str, list[Json], list[Json]]:
        """Check a request's own fields. Return its system prompt, its tools and the items of its history."""

    @abstractmethod
    def user_parts(self, items: list[Json]) -> Iterator[UserPart]:
        """Check and read a run of items from the host's side."""

    @abstractmethod
    def assistant_parts(self, items: list[Json], digest: str) -> Iterator[AssistantPart]:
        """Check and read a run of items from the model's side. `digest` is of all that came before."""

    @abstractmethod
    def events(self, turn: ScriptedTurn) -> Iterator[Json]:
        """Yield the stream events of a reply, except the final ones."""

    @abstractmethod
    def ending(self, turn: ScriptedTurn) -> Iterator[Json | str]:
        """Yield the final events, which say that a reply is complete."""

    def overflow(self, size: int, window: int) -> HttpFault:
        """Return the provider's error for a request of `size` tokens that exceeds `window`."""
        message = self.overflow_message.format(size=size, window=window)
        return HttpFault(400, message, code="context_length_exceeded")

    def error(self, fault: HttpFault) -> Json:
        """Return the body of an error response."""
        kind = "server_error" if fault.status >= 500 else "invalid_request_error"
        return {"error": {"message": fault.message, "type": kind, "param": None, "code": fault.code}}

    def stream_error(self) -> Json:
        """Return the event for an error in mid-stream."""
        return self.error(HttpFault(529, "Overloaded"))

    def whole(self, turn: ScriptedTurn) -> Json:
        """Return the body of a response that is not streamed. By default such a request is refused."""
        raise HttpFault(400, "This test server only streams.")

    def is_assistant(self, item: Json) -> bool:
        """Whether an item of the history was written by the model."""
        return bool(item["role"] == "assistant")

    def check(self, body: Json, request: Request, prefix: Prefix) -> None:
        """Apply the rules that concern a request as a whole."""
        require(request.messages, "messages: at least one is required")
        require(not prefix.open_calls, f"messages: the tool calls {prefix.open_calls} have no tool results")
        require(len(prefix.pictures) <= self.most_pictures, f"too many images: at most {self.most_pictures}")
        for tool in request.tools:
            require_name(tool.name, "tools.name", 64)
            require(tool.parameters.get("type") == "object", "tools: the schema must be of an object")

    def call_id(self, id: str, what: str, pattern: str) -> str:
        """Check a call's id. One that this server wrote itself need not match the pattern."""
        valid = id in self._own_ids or re.fullmatch(pattern, id)
        require(valid, f"{what}: {id!r} does not match the pattern")
        return id

    def caches(self, body: Json) -> bool:
        """Whether the request is written to the simulated prompt cache."""
        return True

    async def respond(self, path: str, headers: dict[str, str], body: bytes) -> HttpResponse:
        """Validate a request, and answer it with the script's next step."""
        try:
            if path.partition("?")[0] != self.path:
                raise HttpFault(404, "Not found")
            key = headers.get("x-api-key") or headers.get("authorization", "").removeprefix("Bearer ")
            if self._key not in (None, key):
                raise HttpFault(401, f"Incorrect API key provided: {key}", code="invalid_api_key")
            return await self._play(*self._admit(body))
        except HttpFault as fault:
            wait = {} if fault.retry_after is None else {"retry-after": f"{fault.retry_after:g}"}
            return HttpResponse(fault.status, [json.dumps(self.error(fault)).encode()], wait)

    def _admit(self, raw: bytes) -> tuple[Json, Request, list[Prefix]]:
        try:
            if len(raw) > self.most_bytes:
                raise HttpFault(413, "Request exceeds the maximum size", code="request_too_large")
            try:
                body = self.last_body = from_json(raw, allow_inf_nan=False)
                request, prefixes = self._read(body)
                self.check(body, request, prefixes[-1])
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                raise HttpFault(400, f"The request body is malformed: {error!r}") from None
        except HttpFault as fault:
            self.refusals.append(fault.message)
            raise
        if prefixes[-1].pictures and not self._sees_images:
            raise HttpFault(400, "This model does not support image input.")
        if self._window and prefixes[-1].tokens > self._window:
            raise self.overflow(prefixes[-1].tokens, self._window)
        return body, request, prefixes

    def _read(self, body: Json) -> tuple[Request, list[Prefix]]:
        """Parse a request. Messages that the last request also began with are not parsed again."""
        system, declared, items = self.head(body)
        tools = [self._tool(tool) for tool in declared]
        head = repr((body["model"], system, tools))
        prefixes = [Prefix(sign("", head), len(head) // 4)]
        known = self._last if head == self._last_head else []
        read: list[tuple[list[Json], Message, Prefix]] = []
        for index, (by_model, group) in enumerate(groupby(items, self.is_assistant)):
            run = list(group)
            if index < len(known) and known[index][0] == run:
                read.append(known[index])
            else:
                known = []
                message = self._message(run, by_model, prefixes[-1].digest)
                read.append((run, message, prefixes[-1].then(message)))
            prefixes.append(read[-1][2])
        self._last, self._last_head = read, head
        messages = tuple(message for _, message, _ in read)
        return Request(system, tuple(tools), messages, body.get("prompt_cache_key", "")), prefixes

    def _tool(self, tool: Json) -> ToolSchema:
        schema = tool[self.schema_field]
        return ToolSchema(name=tool["name"], description=tool.get("description", ""), parameters=schema)

    def _message(self, items: list[Json], by_model: bool, digest: str) -> Message:
        if by_model:
            return AssistantMessage(parts=tuple(self.assistant_parts(items, digest)), model=self.model)
        return UserMessage(parts=tuple(self.user_parts(items)))

    async def _play(self, body: Json, request: Request, prefixes: list[Prefix]) -> HttpResponse:
        size, fault = prefixes[-1].tokens, None
        try:
            reply = await self._player.play(request)
        except (StreamFault, CutStream, StalledStream) as error:
            reply, fault = error.reply, error
        except ContextOverflowError as error:
            raise self.overflow(size, error.window or size - 1) from None
        except ModelError as error:
            raise HttpFault(401 if isinstance(error, ModelAccessError) else 400, str(error)) from None
        if isinstance(reply, BilledAttempt):
            reply, fault = Reply((), usage=reply.usage), StreamFault(Reply(()))
        message = AssistantMessage(parts=reply.parts, model=self.model)
        self._own_ids.update(call.id for call in message.calls if call.id)
        cached = next((prefix.tokens for prefix in reversed(prefixes) if prefix.digest in self._cached), 0)
        if self.caches(body):
            self._cached.add(prefixes[-1].digest)
        counted = Usage(input_tokens=size, cache_read_tokens=cached, output_tokens=tokens(message))
        turn = ScriptedTurn(message, reply.stop, reply.usage or counted, prefixes[-1].digest, body)
        if not body.get("stream"):
            return HttpResponse(200, [json.dumps(self.whole(turn)).encode()], drop=fault is not None)
        events: list[Json | str] = [*self.events(turn)]
        if fault is None:
            events += self.ending(turn)
        elif isinstance(fault, StreamFault):
            events.append(self.stream_error())
        drop = isinstance(fault, CutStream) and fault.drop
        filler = b": keep-alive\n\n" if isinstance(fault, StalledStream) else b""
        return HttpResponse(
            200, list(map(_event, events)), {"content-type": "text/event-stream"}, drop, filler
        )


def _event(event: Json | str) -> bytes:
    if isinstance(event, str):
        return f"data: {event}\n\n".encode()
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n".encode()


def halves(text: str) -> tuple[str, str]:
    """Split a text in two, to stream it in more than one piece."""
    return text[: len(text) // 2], text[len(text) // 2 :]
