"""Repairs and encodes message histories with a cache, so that each turn encodes only its new messages."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from harness.llm.adapter import ModelInfo
from harness.llm.quirks import Dialect
from harness.llm.repair import HistoryRepairer
from harness.llm.types import Message


@dataclass(frozen=True, slots=True)
class EncodedHistory:
    """A repaired history, and each of its messages as JSON. The caller may change `encoded`."""

    messages: list[Message]
    encoded: list[bytes]
    lengths: list[int]
    """For each message of the original history, how many of `messages` there were once it was added."""


@dataclass(slots=True)
class _CachedHistory:
    repair: HistoryRepairer
    later: tuple[Message, ...] = ()
    """The messages added so far, except the first: a reference to it would keep this entry for ever."""
    encoded: list[bytes] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class HistoryEncoder:
    """Encodes the histories of any number of sessions.

    A history's cache entry is keyed by the identity of its first message, and is freed with that message.
    """

    model: ModelInfo
    encode_message: Callable[[Message], bytes]
    dialect: Dialect = field(default_factory=Dialect)
    _cache: dict[int, _CachedHistory] = field(default_factory=dict)

    def encode(self, messages: tuple[Message, ...]) -> EncodedHistory:
        """Repair and encode `messages`, reusing the work done for a prefix of them."""
        cached = self._cached_for(messages)
        for message in messages[1 + len(cached.later) :]:
            cached.repair.add(message)
        cached.later = messages[1:]
        valid = cached.repair.messages + cached.repair.closing()
        settled = max(len(cached.encoded) - 1, 0)
        cached.encoded[settled:] = map(self.encode_message, valid[settled:])
        return EncodedHistory(valid, cached.encoded.copy(), cached.repair.lengths)

    def _cached_for(self, messages: tuple[Message, ...]) -> _CachedHistory:
        if not messages:
            return _CachedHistory(HistoryRepairer(self.model, self.dialect))
        key = id(messages[0])
        cached = self._cache.get(key)
        if cached is None:
            weakref.finalize(messages[0], self._cache.pop, key)
        elif messages[1 : 1 + len(cached.later)] == cached.later:
            return cached
        cached = self._cache[key] = _CachedHistory(HistoryRepairer(self.model, self.dialect))
        cached.repair.add(messages[0])
        return cached
