"""What a wire format must do, and the pieces that all of them use."""

import json
from abc import ABC, abstractmethod
from base64 import b64encode
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from harness.llm.adapter import Delta
from harness.llm.endpoint import Endpoint, Vendor
from harness.llm.estimate import request_tokens, text_tokens
from harness.llm.failures import AttemptError
from harness.llm.transcript import Transcript
from harness.llm.types import (
    AssistantMessage,
    Call,
    Message,
    Picture,
    Request,
    Response,
    Text,
    Thinking,
    Usage,
)
from harness.text import valid_unicode

Json = dict[str, Any]
Stop = Literal["finished", "length", "refusal"]


@dataclass(frozen=True, slots=True)
class Options:
    model: str
    endpoint: Endpoint
    effort: str | None = None
    context_window: int | None = None
    max_output_tokens: int | None = None


@dataclass(slots=True)
class Block:
    """A part of a response that is still arriving."""

    kind: Literal["text", "thinking", "call"]
    pieces: list[str] = field(default_factory=list)
    """Of its text, or of a call's arguments."""
    id: str = ""
    name: str = ""
    cut_off: bool = False
    replay: Json = field(default_factory=dict)

    def part(self, cut_off: bool) -> Text | Thinking | Call:
        # A stream can split a character in two.
        text = "".join(self.pieces).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        valid, replay = valid_unicode(text), json.loads(dump(self.replay)) or None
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
class Draft:
    """A response that is still arriving."""

    blocks: dict[Hashable, Block] = field(default_factory=dict)
    """In the order they began, under whatever the wire knows them by."""
    stop: Stop | None = None
    counts: dict[str, int] = field(default_factory=dict)
    """The server's counts of tokens so far, for a wire that gets them bit by bit."""
    usage: Usage = field(default_factory=Usage)
    began: bool = False
    """Whether any event has come, which shows that the provider took the request on."""
    shown: list[str] = field(default_factory=list)
    """The text of the deltas so far."""

    def counted(self, request: Request) -> Usage:
        """The tokens to pay for: those reported, and an estimate of those that were not."""
        if self.stop and self.usage.input_tokens:
            return self.usage
        kept = "".join(str(piece) for block in self.blocks.values() for piece in block.pieces)
        streamed = max(text_tokens(kept), text_tokens("".join(self.shown)))
        return self.usage.model_copy(
            update={
                "input_tokens": self.usage.input_tokens or request_tokens(request),
                "output_tokens": max(self.usage.output_tokens, streamed),
            }
        )

    def response(self, model: str) -> Response:
        # The SDKs raise nothing for a stream that just stops.
        if self.stop is None:
            raise AttemptError("its stream ended early")
        blocks = list(self.blocks.values())
        last_call = next((block for block in reversed(blocks) if block.kind == "call"), None)
        try:
            parts = tuple(block.part(block is last_call and self.stop != "finished") for block in blocks)
        except (TypeError, AttributeError, ValueError) as error:
            raise AttemptError(f"its reply cannot be read ({error!r})") from None
        return Response(message=AssistantMessage(parts=parts, model=model), stop=self.stop, usage=self.usage)


class Wire(ABC):
    vendor: ClassVar[Vendor]
    path: ClassVar[str]
    efforts: ClassVar[tuple[str, ...]]

    def __init__(self, options: Options) -> None:
        self.options = options

    @abstractmethod
    def encode(self, message: Message) -> bytes:
        """Spell a repaired message as one or more JSON values, with commas between."""

    @abstractmethod
    def body(self, request: Request, transcript: Transcript) -> bytes:
        """Put a request together round its messages, which are already spelled."""

    @abstractmethod
    def read(self, event: Json, draft: Draft) -> Iterator[Delta]:
        """Add an event to the draft, and yield what there is to show. Raises `AttemptError`."""


def dump(*values: Json) -> bytes:
    texts = (json.dumps(value, ensure_ascii=False, separators=(",", ":")) for value in values)
    return valid_unicode(",".join(texts)).encode()


def splice(fields: Json, name: str, items: list[bytes]) -> bytes:
    """A JSON object of the fields that are not None, and of a list whose items are already JSON."""
    head = dump({key: value for key, value in fields.items() if value is not None})
    return b"".join((head[:-1], b',"', name.encode(), b'":[', b",".join(items), b"]}"))


def base64(picture: Picture) -> str:
    return b64encode(picture.data).decode()


def data_url(picture: Picture) -> str:
    return f"data:{picture.media_type};base64,{base64(picture)}"


def openai_usage(whole: int | None, details: Json | None, output: int | None) -> Usage:
    """On both of OpenAI's wires, the count of input tokens includes the cached ones."""
    read = (details or {}).get("cached_tokens") or 0
    written = (details or {}).get("cache_write_tokens") or 0
    return Usage(
        input_tokens=max(whole or 0, read + written),
        cache_read_tokens=read,
        cache_write_tokens=written,
        output_tokens=output or 0,
    )
