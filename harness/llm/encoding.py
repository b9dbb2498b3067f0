"""Remembers how a history was encoded, so that a turn pays only for the messages that are new."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from harness.llm.adapter import ModelInfo
from harness.llm.quirks import Dialect
from harness.llm.repair import HistoryRepairer
from harness.llm.types import Message

_PLAIN = Dialect()


@dataclass(frozen=True, slots=True)
class EncodedHistory:
    """A valid history, and each of its messages as the wire spells it. The caller may change `encoded`."""

    messages: list[Message]
    encoded: list[bytes]
    lengths: list[int]
    """For each message of the original history, how many of `messages` there were once it was added."""


@dataclass(slots=True)
class _CachedHistory:
    repair: HistoryRepairer
    later: tuple[Message, ...] = ()
    """The messages taken in, less the first: holding that one would keep this alive for ever."""
    encoded: list[bytes] = field(default_factory=list)


class HistoryEncoder:
    """Serves any number of sessions. Each is known by its first message, and forgotten along with it."""

    def __init__(
        self, model: ModelInfo, encode: Callable[[Message], bytes], dialect: Dialect = _PLAIN
    ) -> None:
        self._model = model
        self._dialect = dialect
        self._encode = encode
        self._cache: dict[int, _CachedHistory] = {}

    def encode(self, messages: tuple[Message, ...]) -> EncodedHistory:
        cached = self._cached_for(messages)
        for message in messages[1 + len(cached.later) :]:
            cached.repair.add(message)
        cached.later = messages[1:]
        valid = cached.repair.messages + cached.repair.closing()
        settled = max(len(cached.encoded) - 1, 0)
        cached.encoded[settled:] = map(self._encode, valid[settled:])
        return EncodedHistory(valid, cached.encoded.copy(), cached.repair.lengths)

    def _cached_for(self, messages: tuple[Message, ...]) -> _CachedHistory:
        if not messages:
            return _CachedHistory(HistoryRepairer(self._model, self._dialect))
        key = id(messages[0])
        cached = self._cache.get(key)
        if cached is None:
            weakref.finalize(messages[0], self._cache.pop, key)
        elif messages[1 : 1 + len(cached.later)] == cached.later:
            return cached
        cached = self._cache[key] = _CachedHistory(HistoryRepairer(self._model, self._dialect))
        cached.repair.add(messages[0])
        return cached
