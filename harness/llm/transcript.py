"""Remembers how a history was encoded, so that a turn pays only for the messages that are new."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from harness.llm.adapter import ModelInfo
from harness.llm.quirks import Dialect
from harness.llm.repair import Repair
from harness.llm.types import Message

_PLAIN = Dialect()


@dataclass(frozen=True, slots=True)
class Transcript:
    """A valid history, and each of its messages as the wire spells it. The caller may change `encoded`."""

    messages: list[Message]
    encoded: list[bytes]
    lengths: list[int]
    """For each message of the original history, how many of `messages` there were once it was added."""


@dataclass(slots=True)
class _Known:
    repair: Repair
    later: tuple[Message, ...] = ()
    """The messages taken in, less the first: holding that one would keep this alive for ever."""
    encoded: list[bytes] = field(default_factory=list)


class Transcripts:
    """Serves any number of sessions. Each is known by its first message, and forgotten along with it."""

    def __init__(
        self, model: ModelInfo, encode: Callable[[Message], bytes], dialect: Dialect = _PLAIN
    ) -> None:
        self._model = model
        self._dialect = dialect
        self._encode = encode
        self._known: dict[int, _Known] = {}

    def of(self, messages: tuple[Message, ...]) -> Transcript:
        known = self._recall(messages)
        for message in messages[1 + len(known.later) :]:
            known.repair.add(message)
        known.later = messages[1:]
        valid = known.repair.messages + known.repair.closing()
        settled = max(len(known.encoded) - 1, 0)
        known.encoded[settled:] = map(self._encode, valid[settled:])
        return Transcript(valid, known.encoded.copy(), known.repair.lengths)

    def _recall(self, messages: tuple[Message, ...]) -> _Known:
        if not messages:
            return _Known(Repair(self._model, self._dialect))
        key = id(messages[0])
        known = self._known.get(key)
        if known is None:
            weakref.finalize(messages[0], self._known.pop, key)
        elif messages[1 : 1 + len(known.later)] == known.later:
            return known
        known = self._known[key] = _Known(Repair(self._model, self._dialect))
        known.repair.add(messages[0])
        return known
