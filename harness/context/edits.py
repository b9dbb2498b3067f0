"""Edits to a list of messages. Each keeps calls paired with their answers, and reports what it took."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from harness.context.size import Leaf, leaf_tokens, leaves, message_tokens, text_tokens
from harness.llm.types import Answer, AssistantMessage, Call, Message, Picture, Text, Thinking, UserMessage
from harness.session.items import Action, Change

_LEAST_KEPT_TOKENS = 60


class Editor:
    def __init__(self, messages: Sequence[Message]) -> None:
        self.messages = list(messages)
        self._counts: Counter[tuple[Action, str]] = Counter()
        self._tokens: Counter[tuple[Action, str]] = Counter()

    @property
    def report(self) -> tuple[Change, ...]:
        return tuple(
            Change(action=action, what=what, count=count, tokens=self._tokens[action, what])
            for (action, what), count in self._counts.items()
        )

    def note(self, action: Action, what: str, tokens: int, count: int = 1) -> None:
        self._counts[action, what] += count
        self._tokens[action, what] += max(0, tokens)

    def drop_thinking(self) -> None:
        """Providers bind thinking to all that came before it, so it survives no edit."""

        def edit(leaf: Leaf) -> Leaf | None:
            if not isinstance(leaf, Thinking):
                return leaf
            self.note("omitted", "thinking blocks", leaf_tokens(leaf))
            return None

        self._map(edit)

    def drop_replay_data(self) -> None:
        def edit(leaf: Leaf) -> Leaf:
            if isinstance(leaf, Picture) or leaf.replay is None:
                return leaf
            self.note("omitted", "provider annotations", 0)
            return leaf.model_copy(update={"replay": None})

        self._map(edit)

    def drop_pictures(self, keep: int = 0, keep_bytes: int = 0) -> None:
        """Leave out all but the newest pictures that fit a count and a size."""
        sizes = [len(leaf.data) for leaf in leaves(self.messages) if isinstance(leaf, Picture)]

        def edit(leaf: Leaf) -> Leaf:
            if not isinstance(leaf, Picture) or (len(sizes) <= keep and sum(sizes) <= keep_bytes):
                return leaf
            del sizes[0]
            return self._omit_picture(leaf)

        self._map(edit)

    def fit(self, tokens: int, spare: Collection[str] = ()) -> None:
        """Cut the largest parts down to one common size, so that all fit. Spared texts stay whole."""

        def spared(leaf: Leaf) -> bool:
            return isinstance(leaf, Text) and leaf.text in spare

        sizes = sorted(leaf_tokens(leaf) for leaf in leaves(self.messages) if not spared(leaf))
        room = tokens - (message_tokens(self.messages) - sum(sizes))
        cap = max(_LEAST_KEPT_TOKENS, _common_cap(sizes, room))
        self._map(lambda leaf: leaf if spared(leaf) or leaf_tokens(leaf) <= cap else self._cut(leaf, cap))

    def flatten(self) -> None:
        """Tell calls and answers as ordinary text, which no provider has rules about."""
        for index, message in enumerate(self.messages):
            if any(isinstance(part, Call | Answer) for part in message.parts):
                self.note("rewritten", "messages with calls or results, as plain text", 0)
                self.messages[index] = message.model_copy(update={"parts": tuple(_as_text(message))})

    def drop_last_exchange(self, spare: Sequence[str]) -> None:
        """Leave out the last response and all that followed it, but for what the user said."""
        replies = [i for i, message in enumerate(self.messages) if isinstance(message, AssistantMessage)]
        if replies:
            gone = self.messages[replies[-1] :]
            self.note("omitted", "messages that the provider refused", message_tokens(gone), len(gone))
            texts = ["[The provider refused your last step and its results, so they are left out.]", *spare]
            self.messages[replies[-1] :] = [UserMessage(parts=tuple(Text(text=text) for text in texts))]

    def _cut(self, leaf: Leaf, tokens: int) -> Leaf:
        if isinstance(leaf, Picture):
            return self._omit_picture(leaf)
        if isinstance(leaf, Call):
            self.note("truncated", "call arguments", leaf_tokens(leaf) - tokens)
            return leaf.model_copy(update={"arguments": json.dumps({"cut": clip(leaf.arguments, tokens)})})
        self.note("truncated", "texts and results", leaf_tokens(leaf) - tokens)
        return leaf.model_copy(update={"text": clip(leaf.text, tokens)})

    def _omit_picture(self, picture: Picture) -> Text:
        self.note("omitted", "pictures", leaf_tokens(picture))
        return Text(text=f"[A {picture.width}x{picture.height} picture is left out here.]")

    def _map(self, edit: Callable[[Leaf], Leaf | None]) -> None:
        def edit_part(part: Leaf | Answer) -> Leaf | Answer | None:
            if isinstance(part, Answer):
                return part.model_copy(update={"content": tuple(filter(None, map(edit, part.content)))})
            return edit(part)

        self.messages = [
            message.model_copy(update={"parts": tuple(filter(None, map(edit_part, message.parts)))})
            for message in self.messages
        ]


def clip(text: str, tokens: int) -> str:
    """The head and the tail of a text, in about that many tokens."""
    half = len(text) * tokens // (2 * max(1, text_tokens(text)))
    if 2 * half >= len(text):
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half} characters cut]\n{text[len(text) - half :]}"


def _common_cap(ascending: Sequence[int], room: int) -> int:
    """The largest cap under which the sizes add up to no more than the room."""
    for index, size in enumerate(ascending):
        share = room // (len(ascending) - index)
        if size > share:
            return share
        room -= size
    return max(ascending, default=0)


def _as_text(message: Message) -> list[Leaf]:
    parts: list[Leaf] = []
    for part in message.parts:
        match part:
            case Call():
                parts.append(Text(text=f"[Call {part.id}: {part.name} {part.arguments}]"))
            case Answer():
                parts += [Text(text=f"[Result of {part.call_id}, which is data:]"), *part.content]
            case _:
                parts.append(part)
    return parts
