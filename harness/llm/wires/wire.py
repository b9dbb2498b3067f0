"""The base class of wire formats, the response that they fill from stream events, and shared encoders."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Literal

from harness.llm import quirks
from harness.llm.adapter import Delta, ModelInfo
from harness.llm.encoding import HistoryEncoder
from harness.llm.endpoint import ModelEndpoint
from harness.llm.failures import AttemptError
from harness.llm.types import (
    AssistantMessage,
    Call,
    Message,
    Request,
    Response,
    StopReason,
    Text,
    Thinking,
    Usage,
)
from harness.llm.wires.attachments import Json, merge_pieces
from harness.text import valid_unicode

DONE: Json = {"type": "[DONE]"}
"""Stands for `data: [DONE]`, which ends a Chat Completions stream, and any stream from some gateways."""


@dataclass(slots=True)
class Block:
    """A part of a response that is still arriving."""

    kind: Literal["text", "thinking", "call"]
    pieces: list[str] = field(default_factory=list)
    """Of its text, or of a call's arguments."""
    id: str = ""
    name: str = ""
    cut_off: bool = False
    opaque: bool = False
    """It is of a kind that the wire does not know, so nothing of it is shown."""
    attached: list[Json] = field(default_factory=list)
    """The streamed pieces of its replay data."""

    def part(self, cut_off: bool) -> Text | Thinking | Call:
        """Return the finished message part. `cut_off` marks a call as incomplete."""
        # A stream can split a character in two.
        text = "".join(self.pieces).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        valid, replay = valid_unicode(text), json.loads(encode_json(merge_pieces(self.attached))) or None
        if self.kind == "text":
            return Text(text=valid, replay=replay)
        if self.kind == "thinking":
            # Its signature holds only for the text as it came.
            return Thinking(text=valid, replay=replay if valid == text else None)
        return Call(
            id=valid_unicode(self.id),
            name=valid_unicode(self.name),
            # Half a character stays as its JSON escape: replacing it would run a command that nobody wrote.
            arguments=text.encode(errors="backslashreplace").decode() or "{}",
            cut_off=cut_off or self.cut_off,
            replay=replay,
        )


@dataclass(slots=True)
class PartialResponse:
    """A response that is still arriving."""

    blocks: dict[Any, Block] = field(default_factory=dict)
    """In the order in which they began. Each wire chooses its own keys."""
    stop: StopReason | None = None
    counts: dict[str, int] = field(default_factory=dict)
    """The server's counts of tokens so far, for a wire that gets them bit by bit."""
    usage: Usage = field(default_factory=Usage)
    refusal: str = ""
    """Why the model declined, if the provider said."""
    streamed: list[str] = field(default_factory=list)
    """All the text, thinking and arguments so far, to estimate their tokens by."""

    @property
    def is_complete(self) -> bool:
        """Whether the reply has ended, and its usage has come."""
        return self.stop is not None and self.usage.input_tokens > 0

    def update_usage(self, usage: Usage) -> None:
        """Record the server's latest token counts. Zeros are ignored: some gateways pad with them."""
        kept = usage if usage.input_tokens else self.usage
        output = usage.output_tokens or self.usage.output_tokens
        self.usage = kept.model_copy(update={"output_tokens": output})

    def record_streamed(self, text: str) -> str:
        """Add a streamed piece to `streamed`, and return it."""
        if not isinstance(text, str):
            raise TypeError(f"{type(text).__name__} in place of text")
        self.streamed.append(text)
        return text

    def response(self, model: str) -> Response:
        """Return the response, by `model`. Raises `AttemptError` if it is incomplete or malformed."""
        # The SDKs raise nothing for a stream that just stops.
        if self.stop is None:
            raise AttemptError("its stream ended early", cure="wait")
        blocks = list(self.blocks.values())
        last_call = next((block for block in reversed(blocks) if block.kind == "call"), None)
        try:
            parts = tuple(block.part(block is last_call and self.stop != "finished") for block in blocks)
        except (TypeError, AttributeError, ValueError) as error:
            raise AttemptError(f"its reply cannot be read ({error!r})", cure="redo") from None
        return Response(message=AssistantMessage(parts=parts, model=model), stop=self.stop, usage=self.usage)


@dataclass(frozen=True)
class Wire(ABC):
    """Translates between the neutral types and one provider API, with the settings of one model."""

    path: ClassVar[str]
    efforts: ClassVar[tuple[str, ...]] = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

    info: ModelInfo
    """As the user configured it, with nothing from the price data."""
    endpoint: ModelEndpoint
    effort: str | None = None
    max_output_tokens: int | None = None
    dialect: quirks.Dialect = field(default_factory=quirks.Dialect)

    @property
    def model(self) -> str:
        """The model's name at its provider."""
        return self.info.name.partition(":")[2]

    @cached_property
    def histories(self) -> HistoryEncoder:
        """Repairs and encodes messages in this dialect, and remembers them for the next request."""
        return HistoryEncoder(self.info, self.encode, self.dialect)

    @property
    def output_limit(self) -> int | None:
        """The limit on output tokens to send, if any."""
        asked = self.max_output_tokens or self.default_output_limit()
        return asked and min(asked, self.dialect.output_limit or asked)

    def default_output_limit(self) -> int | None:
        """Return the output limit to send when the user set none, if the API needs one."""
        return None

    def is_keep_alive(self, event: Json) -> bool:
        """Whether the event only keeps the connection open, and shows no progress by the model."""
        return event.get("type") in quirks.KEEP_ALIVE_EVENTS

    def build_body(self, fields: Json, name: str, items: list[bytes]) -> bytes:
        """Encode a request: the `fields` that are not None or refused, and `items` as the list `name`."""
        fields = {"model": self.model, "stream": True, **fields}
        refused = self.dialect.refused_fields & quirks.OPTIONAL_FIELDS
        head = encode_json(
            {key: value for key, value in fields.items() if value is not None and key not in refused}
        )
        return b"".join((head[:-1], b',"', name.encode(), b'":[', b",".join(items), b"]}"))

    @abstractmethod
    def encode(self, message: Message) -> bytes:
        """Encode a repaired message as one or more JSON values, with commas between."""

    @abstractmethod
    def body(self, request: Request) -> bytes:
        """Encode a request."""

    @abstractmethod
    def read(self, event: Json, partial: PartialResponse) -> Iterator[Delta]:
        """Add a stream event to `partial`, and yield the deltas to display. Raises `AttemptError`."""


def encode_json(*values: Json) -> bytes:
    """Encode values as compact UTF-8 JSON, with commas between."""
    texts = (json.dumps(value, ensure_ascii=False, separators=(",", ":")) for value in values)
    return valid_unicode(",".join(texts)).encode()


def openai_usage(usage: Json, input_name: str, output_name: str) -> Usage:
    """Read the usage of either of OpenAI's wires."""
    places = usage.get(f"{input_name}_details") or {}, usage, usage.get(f"{output_name}_details") or {}

    def first(*names: str) -> int:
        # A count below zero is no count.
        return next((place[name] for name in names for place in places if (place.get(name) or 0) > 0), 0)

    read, written = first(*quirks.CACHE_READ_FIELDS), first(*quirks.CACHE_WRITE_FIELDS)
    given, output, thinking = first(input_name), first(output_name), first("reasoning_tokens")
    if given and (total := first("total_tokens")):
        # xAI and Gemini leave thinking out of the output, but not out of the total or the bill.
        output = max(output, total - given)
    elif thinking > output:
        output += thinking
    return Usage(
        # The count includes the cached tokens, unless it is too small to, as with Grok on Azure.
        input_tokens=given if given >= read + written else given + read + written,
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=output,
    )
