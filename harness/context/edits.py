"""Edits that shrink or simplify a list of messages, each keeping calls paired with their answers."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

from harness.llm.estimate import Leaf, leaf_tokens, leaves, message_tokens, text_tokens
from harness.llm.types import Answer, Call, Message, PictureContent, Text, Thinking, ToolSchema, UserMessage
from harness.session.items import Action, Change

LEAST_KEPT_TOKENS = 60
_CUT_MARK = re.compile(r"\n\[\d+ characters cut\]\n")


class MessageEditor:
    """Applies edits to its own copy of a message list, and keeps a report of what they changed."""

    def __init__(self, messages: Sequence[Message], report: Iterable[Change] = ()) -> None:
        """`report` lists the edits that these messages have had already."""
        self.messages = list(messages)
        self.tools: tuple[ToolSchema, ...] = ()
        """The tools that the edited messages tell the model to use."""
        self._counts: Counter[tuple[Action, str]] = Counter()
        self._tokens: Counter[tuple[Action, str]] = Counter()
        for change in report:
            self.add_to_report(change.action, change.what, change.tokens, change.count)

    def __copy__(self) -> "MessageEditor":
        twin = MessageEditor(self.messages, self.report)
        twin.tools = self.tools
        return twin

    @property
    def report(self) -> tuple[Change, ...]:
        """The changes so far, added up by kind."""
        return tuple(
            Change(action=action, what=what, count=count, tokens=self._tokens[action, what])
            for (action, what), count in self._counts.items()
        )

    def add_to_report(self, action: Action, what: str, tokens: int, count: int = 1) -> None:
        """Record a change to `count` things of the kind `what`, which affected `tokens`."""
        self._counts[action, what] += count
        self._tokens[action, what] += max(0, tokens)

    def add_tool(self, tool: ToolSchema) -> None:
        """Record that the edited messages need this tool."""
        if tool not in self.tools:
            self.tools += (tool,)

    def drop_thinking(self) -> None:
        """Remove all thinking. Providers sign it together with all before it, so any edit voids it."""

        def edit(leaf: Leaf) -> Leaf | None:
            if not isinstance(leaf, Thinking):
                return leaf
            self.add_to_report("omitted", "thinking blocks", leaf_tokens(leaf))
            return None

        self.map(edit)

    def drop_replay_data(self) -> None:
        """Remove the provider's data, such as signatures, from every part."""

        def edit(leaf: Leaf) -> Leaf:
            if isinstance(leaf, PictureContent) or leaf.replay is None:
                return leaf
            self.add_to_report("omitted", "provider annotations", 0)
            return leaf.model_copy(update={"replay": None})

        self.map(edit)

    def drop_pictures(self, keep: int = 0, keep_bytes: int = 0) -> None:
        """Leave out all but the newest pictures that fit a count and a size."""
        sizes = [len(leaf.data) for leaf in leaves(self.messages) if isinstance(leaf, PictureContent)]

        def edit(leaf: Leaf) -> Leaf:
            if not isinstance(leaf, PictureContent) or (len(sizes) <= keep and sum(sizes) <= keep_bytes):
                return leaf
            del sizes[0]
            return self._omit_picture(leaf)

        self.map(edit)

    def fit(self, tokens: int, spare: Collection[str] = ()) -> None:
        """Cut the largest parts down to one common size, so that all fit. Spared texts stay whole."""

        def spared(leaf: Leaf) -> bool:
            return isinstance(leaf, Text) and leaf.text in spare

        room = tokens - sum(map(leaf_tokens, filter(spared, leaves(self.messages))))
        self.cut(lambda leaf: not spared(leaf), room)

    def cut(self, chosen: Callable[[Leaf], bool], tokens: int) -> None:
        """Cut the largest of the chosen parts down to one common size, so that the chosen fit in `tokens`."""
        sizes = sorted(map(leaf_tokens, filter(chosen, leaves(self.messages))))
        cap = max(LEAST_KEPT_TOKENS, _common_cap(sizes, tokens))
        self.map(lambda leaf: self._cut(leaf, cap) if leaf_tokens(leaf) > cap and chosen(leaf) else leaf)

    def flatten(self) -> None:
        """Rewrite calls and answers as plain text, which no provider has rules about."""
        for index, message in enumerate(self.messages):
            if any(isinstance(part, Call | Answer) for part in message.parts):
                self.add_to_report("rewritten", "messages with calls or results, as plain text", 0)
                self.messages[index] = message.model_copy(update={"parts": tuple(_as_text(message))})

    def drop_step(self, start: int, end: int, keep: Callable[[str], bool]) -> None:
        """Replace the messages from `start` up to `end` with a note and the user texts that `keep` picks."""
        gone = self.messages[start:end]
        told = leaves(message for message in gone if isinstance(message, UserMessage))
        kept = [leaf for leaf in told if isinstance(leaf, Text) and keep(leaf.text)]
        self.add_to_report("omitted", "messages that the provider refused", message_tokens(gone), len(gone))
        note = Text(text="[The provider refused your work here and its results, so they are left out.]")
        self.messages[start:end] = [UserMessage(parts=(note, *kept))]

    def map(self, edit: Callable[[Leaf], Leaf | None], end: int | None = None) -> None:
        """Replace or remove each part before the message `end`. Unchanged messages keep their identity."""

        def edit_part(part: Leaf | Answer) -> Leaf | Answer | None:
            if isinstance(part, Answer):
                return part.model_copy(update={"content": tuple(filter(None, map(edit, part.content)))})
            return edit(part)

        for index, message in enumerate(self.messages[:end]):
            if (parts := tuple(filter(None, map(edit_part, message.parts)))) != message.parts:
                self.messages[index] = message.model_copy(update={"parts": parts})

    def _cut(self, leaf: Leaf, tokens: int) -> Leaf:
        if isinstance(leaf, PictureContent):
            return self._omit_picture(leaf)
        if isinstance(leaf, Call):
            self.add_to_report("truncated", "call arguments", leaf_tokens(leaf) - tokens)
            return leaf.model_copy(update={"arguments": json.dumps({"cut": clip(leaf.arguments, tokens)})})
        self.add_to_report("truncated", "texts and results", leaf_tokens(leaf) - tokens)
        return leaf.model_copy(update={"text": clip(leaf.text, tokens)})

    def _omit_picture(self, picture: PictureContent) -> Text:
        self.add_to_report("omitted", "pictures", leaf_tokens(picture))
        return Text(text=f"[A {picture.width}x{picture.height} picture is left out here.]")


def clip(text: str, tokens: int) -> str:
    """Cut the middle out of a text, leaving about `tokens` of its head and tail."""
    half = len(text) * tokens // (2 * max(1, text_tokens(text)))
    if 2 * half >= len(text):
        return text
    return f"{text[:half]}\n[{len(text) - 2 * half} characters cut]\n{text[len(text) - half :]}"


def is_clip_of(text: str, originals: Iterable[str]) -> bool:
    """Whether `clip`, used once or more, could have made this text of one of the originals."""
    head, *rest = _CUT_MARK.split(text)
    if not head or len(rest) != 1:
        return False
    return any(original.startswith(head) and original.endswith(rest[0]) for original in originals)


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
