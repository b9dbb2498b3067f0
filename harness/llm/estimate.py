"""Estimates token counts of text, messages and requests, without a tokenizer."""

import json
import string
from collections.abc import Iterable, Iterator

from harness.llm.types import Answer, Call, Message, PictureContent, Request, Text, Thinking, ToolSchema

Leaf = Text | PictureContent | Thinking | Call
"""A message part that has no parts of its own."""

_PROSE = (string.ascii_letters + " ").encode() + bytes(range(128, 256))
_TOKENS_PER_PART = 6
_PIXELS_PER_TOKEN = 750


def text_tokens(text: str) -> int:
    """Estimate the tokens of a text."""
    # Prose, in any script, packs about four bytes into a token. Digits and punctuation pack far fewer.
    data = text.encode(errors="replace")
    dense = len(data.translate(None, _PROSE))
    return (len(data) - dense) // 4 + dense * 3 // 5


def leaves(messages: Iterable[Message]) -> Iterator[Leaf]:
    """Yield every part of the messages, with each `Answer` replaced by its content."""
    for message in messages:
        for part in message.parts:
            if isinstance(part, Answer):
                yield from part.content
            else:
                yield part


def leaf_tokens(leaf: Leaf) -> int:
    """Estimate the tokens of one message part, with its overhead."""
    match leaf:
        case PictureContent():
            return _TOKENS_PER_PART + leaf.width * leaf.height // _PIXELS_PER_TOKEN
        case Call():
            return _TOKENS_PER_PART + text_tokens(leaf.arguments)
        case Text() | Thinking():
            return _TOKENS_PER_PART + text_tokens(leaf.text)


def message_tokens(messages: Iterable[Message]) -> int:
    """Estimate the tokens of all the messages."""
    return sum(map(leaf_tokens, leaves(messages)))


def frame_tokens(system: str, tools: Iterable[ToolSchema]) -> int:
    """Estimate the tokens of a request's frame: its system prompt and tool schemas."""
    return text_tokens(system + json.dumps([tool.model_dump() for tool in tools]))


def request_tokens(request: Request) -> int:
    """Estimate the input tokens of a request."""
    return frame_tokens(request.system, request.tools) + message_tokens(request.messages)
