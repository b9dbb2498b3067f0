"""Provider-neutral types for messages, requests and responses.

Messages and their parts are stored in sessions, so a change to them is a change of the stored format.
"""

from base64 import b64encode
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, JsonValue


class Frozen(BaseModel):
    """Immutable data that survives a round trip through JSON."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, ser_json_bytes="base64", val_json_bytes="base64"
    )


Replay = dict[str, JsonValue]
"""Provider data to send back with a part, such as a signature. Only the adapter that wrote it reads it."""


class Text(Frozen):
    """Plain text from the user, a tool or the model."""

    kind: Literal["text"] = "text"
    text: str
    replay: Replay | None = None


class PictureContent(Frozen):
    """An encoded image, with its size in pixels."""

    kind: Literal["picture"] = "picture"
    media_type: str
    data: bytes = Field(repr=False)
    width: int
    height: int

    @property
    def base64(self) -> str:
        """The data in Base64."""
        return b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        """The picture as a `data:` URL."""
        return f"data:{self.media_type};base64,{self.base64}"


class Thinking(Frozen):
    """The model's reasoning. The text is empty where the provider hides it."""

    kind: Literal["thinking"] = "thinking"
    text: str
    replay: Replay | None = None


class Call(Frozen):
    """A model's call of a tool. Nothing in it has been checked."""

    kind: Literal["call"] = "call"
    id: str
    name: str
    arguments: str
    """As the model wrote them, which need not be JSON."""
    cut_off: bool = False
    """The response ended before the call was known to be whole, so it must not run."""
    replay: Replay | None = None


Content = Annotated[Text | PictureContent, Field(discriminator="kind")]


class Answer(Frozen):
    """The result of a tool call. Each call gets exactly one."""

    kind: Literal["answer"] = "answer"
    call_id: str
    content: tuple[Content, ...]
    is_error: bool = False


UserPart = Text | PictureContent | Answer
AssistantPart = Text | Thinking | Call


class UserMessage(Frozen):
    """Tool results and user input. Answers come first, in the order of their calls."""

    role: Literal["user"] = "user"
    parts: tuple[Annotated[UserPart, Field(discriminator="kind")], ...]


class AssistantMessage(Frozen):
    """What the model wrote in one response."""

    role: Literal["assistant"] = "assistant"
    parts: tuple[Annotated[AssistantPart, Field(discriminator="kind")], ...]
    model: str
    """The model that wrote it, as WIRE:NAME. Thinking and replay data go back to that model alone."""

    @property
    def text(self) -> str:
        """The text parts, joined by line breaks."""
        return "\n".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def calls(self) -> tuple[Call, ...]:
        """The tool calls, in order."""
        return tuple(part for part in self.parts if isinstance(part, Call))


Message = UserMessage | AssistantMessage


class ToolSchema(Frozen):
    """A tool as it is described to the model. `parameters` is a JSON Schema of an object."""

    name: str
    description: str
    parameters: dict[str, JsonValue]


class Usage(Frozen):
    """The token counts of one request and its response."""

    input_tokens: int = 0
    """The whole request, cached or not."""
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    """The whole response, thinking included."""


StopReason = Literal["finished", "length", "refusal"]
"""Why a response ended: the model was done, it reached a token limit, or it declined."""


class Response(Frozen):
    """One complete response. Its text is valid Unicode."""

    message: AssistantMessage
    stop: StopReason = "finished"
    usage: Usage = Usage()
    cost: float | None = None
    """In US dollars; None if the model's price is not known."""


@dataclass(frozen=True, slots=True)
class Request:
    """All that a model is sent.

    Each call in it has a distinct id, and one answer at the start of the next message. Two user messages
    may follow each other, where a request was given up. A message that an earlier request held is the
    same object here, so an adapter may remember its encoding.
    """

    system: str
    tools: tuple[ToolSchema, ...]
    messages: tuple[Message, ...]
    cache_key: str = ""
    """The same for requests that share a prefix."""
    stable_prefixes: tuple[int, ...] = ()
    """Counts of leading messages that are likely to survive a context reset, in ascending order.

    A hint, for an adapter whose provider caches only where it is told to. Any other may ignore it.
    """
