"""Repairs a message history so that every provider accepts it. The stored history does not change.

It applies the strictest rules of any wire format, so a wire only has to encode what it is given:

- Roles alternate, and the first and last messages are the user's.
- No message is empty, no text is blank, and all text is valid Unicode.
- Each call has a plain name, an id of its own and a JSON object for arguments.
- An id goes back unchanged to the model that wrote it. Any other model gets it in a style that it takes.
- Each call has one answer, at the start of the next message, in the order of the calls.
- Thinking goes back only to the model that wrote it, and never ends a message.

What it does to a message depends only on the messages before it. So a longer history gives a longer
request with the same beginning, which prompt caches and thinking signatures both depend on.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterable
from itertools import count

from pydantic_core import from_json

from harness.llm.adapter import ModelInfo
from harness.llm.quirks import Dialect
from harness.llm.types import (
    Answer,
    AssistantMessage,
    Call,
    Message,
    PictureContent,
    Text,
    Thinking,
    UserMessage,
)
from harness.text import valid_unicode
from sandbox_agent.shared.pictures import MAX_BYTES, MAX_SIDE

_MEDIA_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")


class HistoryRepairer:
    """Builds a valid history in `messages`, from the original messages given one at a time."""

    def __init__(self, model: ModelInfo, dialect: Dialect) -> None:
        self.messages: list[Message] = []
        """The valid history so far. Only the last can still change, and only by gaining parts."""
        self.lengths: list[int] = []
        """How long `messages` was after each call of `add`."""
        self._model = model
        self._dialect = dialect
        self._ids: set[str] = set()
        self._open: list[tuple[str, str]] = []
        """The calls that wait for an answer: the id that each came with, and the id that it is sent with."""

    def add(self, message: Message) -> None:
        """Repair the next message and add it. It may be merged into the last one, or left out."""
        if isinstance(message, UserMessage):
            self._add_user(message)
        else:
            self._add_assistant(message)
        self.lengths.append(len(self.messages))

    def closing(self) -> list[Message]:
        """Return the user message that must follow `messages` before the model can reply, if any."""
        if self.messages and isinstance(self.messages[-1], UserMessage):
            return []
        return [
            UserMessage(parts=tuple(_unanswered(id) for _, id in self._open) or (Text(text="Continue."),))
        ]

    def _add_user(self, message: UserMessage) -> None:
        waiting: defaultdict[str, deque[str]] = defaultdict(deque)
        for given, sent in self._open:
            waiting[given].append(sent)
        answers: dict[str, Answer] = {}
        rest: list[Text | PictureContent] = []
        for part in message.parts:
            if not isinstance(part, Answer):
                rest += self._content([part])
                continue
            content = self._content(part.content) or [Text(text="(no output)")]
            if waiting[part.call_id]:
                sent = waiting[part.call_id].popleft()
                answers[sent] = Answer(call_id=sent, content=tuple(content), is_error=part.is_error)
            else:
                rest += [Text(text="Output of an earlier tool call:"), *content]
        parts = (*(answers.get(id) or _unanswered(id) for _, id in self._open), *rest)
        self._open = []
        if self.messages and isinstance(last := self.messages[-1], UserMessage):
            self.messages[-1] = UserMessage(parts=last.parts + parts)
        elif parts:
            self.messages.append(UserMessage(parts=parts))

    def _content(self, parts: Iterable[Text | PictureContent]) -> list[Text | PictureContent]:
        return [
            self._picture(part) if isinstance(part, PictureContent) else Text(text=valid_unicode(part.text))
            for part in parts
            if isinstance(part, PictureContent) or part.text.strip()
        ]

    def _picture(self, picture: PictureContent) -> Text | PictureContent:
        if not self._model.sees_images:
            return Text(text="(A picture was left out: this model reads only text.)")
        if (
            picture.media_type not in _MEDIA_TYPES
            or not 0 < len(picture.data) <= MAX_BYTES
            or max(picture.width, picture.height) > MAX_SIDE
        ):
            return Text(text="(A picture was left out: its type or size cannot be sent.)")
        return picture

    def _add_assistant(self, message: AssistantMessage) -> None:
        own = message.model == self._model.name
        kept = [part for part in message.parts if _worth_sending(part, own)]
        while kept and isinstance(kept[-1], Thinking):
            kept.pop()
        # Even an empty reply answered a request, and the next request must begin with all of that one.
        self.messages += self.closing()
        self._open = []
        if kept:
            parts = tuple(self._assistant_part(part, own) for part in kept)
            self.messages.append(AssistantMessage(parts=parts, model=message.model))

    def _assistant_part(self, part: Text | Thinking | Call, own: bool) -> Text | Thinking | Call:
        refused = self._dialect.refused_fields
        replay = {k: v for k, v in part.replay.items() if k not in refused} if own and part.replay else None
        if not isinstance(part, Call):
            return type(part)(text=valid_unicode(part.text), replay=replay)
        name = re.sub(r"[^A-Za-z0-9_-]", "_", part.name[:64]) or "unnamed"
        id = self._id(part.id, name, own)
        self._ids.add(id)
        self._open.append((part.id, id))
        return Call(id=id, name=name, arguments=_arguments(part.arguments), replay=replay)

    def _id(self, given: str, name: str, own: bool) -> str:
        style = self._dialect.ids
        intact = given.strip() and given.isprintable() and "\ufffd" not in given
        trusted = own and intact and self._dialect.keeps_own_ids
        if given not in self._ids and (trusted or re.fullmatch(style.pattern, given)):
            return given
        spare = (style.template.format(name=name, index=n, number=n + 1) for n in count(len(self._ids)))
        return next(id for id in spare if id not in self._ids)


def _worth_sending(part: Text | Thinking | Call, own: bool) -> bool:
    if isinstance(part, Thinking):
        return own and bool(part.replay)
    return isinstance(part, Call) or bool(part.text.strip())


def _unanswered(id: str) -> Answer:
    return Answer(call_id=id, content=(Text(text="No result was recorded for this call."),), is_error=True)


def _arguments(text: str) -> str:
    """Servers parse replayed arguments, and one that they cannot parse fails every later request."""
    try:
        value = from_json(text.encode())
        json.dumps(value, allow_nan=False)
    except ValueError:
        return "{}"
    return text if isinstance(value, dict) else "{}"
