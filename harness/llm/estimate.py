"""Estimates the tokens of an attempt whose provider did not report them."""

from collections.abc import Iterable

from harness.llm.types import Answer, AssistantMessage, Call, Picture, Request, Text, Thinking, Usage

_BYTES_PER_TOKEN = 4
_PIXELS_PER_TOKEN = 750


def tokens_in(size: int) -> int:
    """The tokens in so many bytes of text."""
    return -(-size // _BYTES_PER_TOKEN)


def text_tokens(text: str) -> int:
    return tokens_in(len(text.encode(errors="replace")))


def exchange_usage(request: Request, reply: AssistantMessage) -> Usage:
    """The usage of a whole reply, with nothing cached."""
    return Usage(input_tokens=request_tokens(request), output_tokens=_tokens(reply.parts))


def request_tokens(request: Request) -> int:
    tools = sum(text_tokens(tool.model_dump_json()) for tool in request.tools)
    return text_tokens(request.system) + tools + sum(_tokens(message.parts) for message in request.messages)


def _tokens(parts: Iterable[Text | Picture | Answer | Thinking | Call]) -> int:
    total = 0
    for part in parts:
        match part:
            case Answer():
                total += _tokens(part.content)
            case Picture():
                total += part.width * part.height // _PIXELS_PER_TOKEN
            case Call():
                total += text_tokens(part.name + part.arguments)
            case _:
                total += text_tokens(part.text)
    return total
