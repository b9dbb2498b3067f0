"""Builds each request, and says when and how the past must be edited."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from harness.context import compaction
from harness.context.context import Context
from harness.context.edits import Editor, clip
from harness.context.size import message_tokens
from harness.llm.adapter import ModelInfo
from harness.llm.types import Message, Request, Text, UserMessage
from harness.session.items import Change, ResetCause

# The strictest provider takes 100 pictures and 32 MB in a request, and base64 adds a third.
_MOST_PICTURES = 90
_MOST_PICTURE_BYTES = 20_000_000
_FULL = 0.8
"""The share of the window at which to compact. The rest is room for the response."""


@dataclass(frozen=True, slots=True)
class Draft:
    """A context reset that lacks only what the builder cannot get for itself."""

    messages: tuple[Message, ...]
    report: tuple[Change, ...]
    summary_request: Request | None = None
    summary_tokens: int = 0

    def finish(self, summary: str | None, running: Sequence[str]) -> tuple[Message, ...]:
        """The new messages, given the summary (None if it could not be had) and the running calls."""
        messages = list(self.messages)
        if self.summary_request is not None:
            told = (
                "[Earlier turns were left out to fit the context.]"
                if summary is None
                else f"[Earlier turns, summarised:]\n{clip(summary, max(200, self.summary_tokens))}"
            )
            messages[0] = _with_text(messages[0], told)
        if running:
            messages[-1] = _with_text(messages[-1], "[Still running:]\n" + "\n".join(running))
        return tuple(messages)


class ContextBuilder(Protocol):
    """Pure: it does no I/O, and changes no context."""

    def build(self, context: Context, cache_key: str) -> Request: ...

    def review(self, context: Context, model: ModelInfo) -> Sequence[ResetCause]:
        """The reasons to reset the context before the next request."""

    def draft(self, context: Context, model: ModelInfo, cause: ResetCause, attempt: int) -> Draft | None:
        """A reset for the cause, of which this turn has had `attempt` already. None if none would help."""


class StandardBuilder:
    def build(self, context: Context, cache_key: str) -> Request:
        return Request(context.system, context.tools, tuple(context.messages), cache_key)

    def review(self, context: Context, model: ModelInfo) -> Sequence[ResetCause]:
        causes: list[ResetCause] = []
        if context.reframed:
            causes.append("frame")
        if context.pictures and context.takes_pictures is False:
            causes.append("pictures_refused")
        elif context.pictures > _MOST_PICTURES or context.picture_bytes > _MOST_PICTURE_BYTES:
            causes.append("many_pictures")
        if model.context_window is not None and context.tokens > model.context_window * _FULL:
            causes.append("window")
        return causes

    def draft(self, context: Context, model: ModelInfo, cause: ResetCause, attempt: int) -> Draft | None:
        editor = Editor(context.messages)
        editor.drop_thinking()
        match cause:
            case "window" | "overflow":
                return _shrink(editor, context, model.context_window)
            case "frame":
                editor.drop_replay_data()
                if not model.sees_images:
                    editor.drop_pictures()
                return Draft(tuple(editor.messages), editor.report)
            case "many_pictures":
                # Well under the limits, so that the cached prefix then holds for many turns.
                editor.drop_pictures(_MOST_PICTURES // 4, _MOST_PICTURE_BYTES // 2)
            case "pictures_refused":
                editor.drop_pictures()
            case "history_refused":
                _make_plainer(editor, context, attempt)
        return Draft(tuple(editor.messages), editor.report) if editor.report else None


def _shrink(editor: Editor, context: Context, window: int | None) -> Draft | None:
    target = compaction.target_tokens(context, window)
    request = compaction.compact(editor, context, target)
    if message_tokens(editor.messages) > 0.9 * message_tokens(context.messages):
        return None
    return Draft(tuple(editor.messages), editor.report, request, compaction.summary_tokens(target))


def _make_plainer(editor: Editor, context: Context, attempt: int) -> None:
    """A provider seldom says which item it refuses, so take the mildest step that changes anything."""
    editor.drop_replay_data()
    if not editor.report:
        editor.flatten()
    if not editor.report and attempt < 3:
        editor.drop_last_exchange(context.unread)


def _with_text(message: Message, text: str) -> Message:
    assert isinstance(message, UserMessage)
    return UserMessage(parts=(*message.parts, Text(text=text)))
