"""Stores a reset's unchanged messages as index ranges, so that the stored history grows only linearly."""

from collections.abc import Sequence

from harness.llm.types import Message
from harness.session.items import Kept


def pack(messages: Sequence[Message], before: Sequence[Message]) -> tuple[Message | Kept, ...]:
    """`messages`, with each run of those that `before` also holds replaced by its range there."""
    places = {id(message): index for index, message in enumerate(before)}
    packed: list[Message | Kept] = []
    for position, message in enumerate(messages):
        index = places.get(id(message), position)
        if index >= len(before) or before[index] != message:
            packed.append(message)
        elif packed and isinstance(last := packed[-1], Kept) and last.stop == index:
            packed[-1] = Kept(start=last.start, stop=index + 1)
        else:
            packed.append(Kept(start=index, stop=index + 1))
    return tuple(packed)


def unpack(packed: Sequence[Message | Kept], before: Sequence[Message]) -> list[Message]:
    """Reverse `pack`, given the same `before`."""
    return [
        message
        for piece in packed
        for message in (before[piece.start : piece.stop] if isinstance(piece, Kept) else [piece])
    ]
