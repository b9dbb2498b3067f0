"""Edits to try, one at a time, on a history that the provider refuses without saying which part."""

from collections.abc import Iterator, Sequence
from copy import copy

from harness.context import compaction
from harness.context.context import Context
from harness.context.edits import MessageEditor
from harness.llm.estimate import message_tokens
from harness.llm.types import AssistantMessage, Message

_STEPS_TRIED = 2


def remedies(context: Context) -> Iterator[MessageEditor]:
    """Yield each edit to try, mildest first. Each starts afresh from the refused messages."""
    plain = MessageEditor(context.refused or context.messages)
    plain.drop_thinking()
    plain.drop_replay_data()
    if plain.report:
        yield plain
    flat = copy(plain)
    flat.flatten()
    if flat.report != plain.report:
        yield flat

    count = len(flat.messages)
    starts = [index for index, message in enumerate(flat.messages) if isinstance(message, AssistantMessage)]
    steps = list(zip(starts, [*starts[1:], count], strict=False))
    for start, end in reversed(steps[-_STEPS_TRIED:]):
        # What the user said stays, unless a run has already failed on it.
        suspect = context.failed_before and end == count
        editor = copy(flat)
        editor.drop_step(start, end, context.unread.__contains__ if suspect else context.is_pinned)
        yield editor

    editor = copy(flat)
    compaction.drop_outputs(editor, context, count)
    if editor.report != flat.report:
        yield editor
    if context.failed_before:
        # The last resorts, or one stored item could make every later request fail.
        for keep in (context.is_pinned, *([context.unread.__contains__] if context.unread else [])):
            editor = copy(flat)
            editor.drop_step(0, count, keep)
            yield editor


def restoration(messages: Sequence[Message], context: Context) -> MessageEditor:
    """Return the edit that restores `messages`, after remedies that did not get a request accepted."""
    editor = MessageEditor(messages)
    editor.drop_thinking()
    tokens = message_tokens(editor.messages) - message_tokens(context.messages)
    editor.add_to_report("restored", "messages, since editing them did not help", tokens, len(messages))
    return editor
