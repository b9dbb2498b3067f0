"""Anthropic's prompt cache, applied to the request bodies that an agent really sends.

A prefix runs through tools, system prompt and messages. It is cached only at a block that is marked, and
only from a minimum size on. It lasts for five minutes after its last use, and is found only within twenty
blocks before a mark.
"""

import json
from collections.abc import Iterator
from itertools import accumulate

from harness.llm.adapter import Prices
from harness.llm.types import Usage
from harness.testing.servers.rules import Json

MODEL = "claude-sonnet-4-6"
"""Its window of a million tokens holds a whole session, which an agent that never compacts needs."""
PRICES = Prices(input=3e-6, cache_write=3.75e-6, cache_read=0.3e-6, output=15e-6, cache_lifetime=300)

_FEWEST_CACHED_TOKENS = 1024
_LOOKBACK_BLOCKS = 20
_TOKENS_PER_BLOCK = 4


def tokens(text: str) -> int:
    """Count one block's tokens, at four characters each."""
    return _TOKENS_PER_BLOCK + len(text) // 4


class PromptCache:
    """The cache entries of one session, each with the time at which it expires."""

    def __init__(self) -> None:
        self._expires: dict[int, float] = {}

    def use(self, body: Json, now: float) -> Usage:
        """Read and write the cache for one request. Returns how its input is charged."""
        blocks = list(_blocks(body))
        texts = [_text(block) for block in blocks]
        sizes = list(accumulate(map(tokens, texts)))
        keys = list(accumulate(map(hash, texts), lambda before, block: hash((before, block))))
        marks = [i for i, block in enumerate(blocks) if "cache_control" in block]
        marks = [mark for mark in marks if sizes[mark] >= _FEWEST_CACHED_TOKENS]
        searched = (i for mark in marks for i in range(max(0, mark - _LOOKBACK_BLOCKS + 1), mark + 1))
        hits = sorted(i for i in searched if self._expires.get(keys[i], -1) >= now)[-1:]
        # A mark within what is read keeps its entry alive, but cannot make one: that is a write, at a price.
        marked = [i for i in marks if [i] >= hits or self._expires.get(keys[i], -1) >= now]
        for index in (*hits, *marked):
            self._expires[keys[index]] = now + PRICES.cache_lifetime
        read = sizes[hits[0]] if hits else 0
        written = sizes[marks[-1]] - read if marks else 0
        return Usage(input_tokens=sizes[-1], cache_read_tokens=read, cache_write_tokens=written)


def _blocks(body: Json) -> Iterator[Json]:
    yield from body.get("tools") or ()
    for content in (body.get("system") or [], *(message["content"] for message in body["messages"])):
        yield from _as_blocks(content)


def _as_blocks(content: str | list[Json]) -> list[Json]:
    return [{"text": content}] if isinstance(content, str) else content


def _text(block: Json) -> str:
    """What the model reads of a block."""
    match block:
        case {"text": str(text)}:
            return text
        case {"type": "tool_result"}:
            return "".join(map(_text, _as_blocks(block["content"])))
        case {"type": "tool_use"}:
            return json.dumps(block["input"])
    return json.dumps([block["name"], block.get("description"), block["input_schema"]])
