"""Remembers the ids of operations whose results are gone, so that none runs again."""

from bisect import bisect_right
from hashlib import blake2b


class CompletedIds:
    """A set of operation ids, which stores a run of sequential ids, "PREFIX.N", as one range."""

    def __init__(self) -> None:
        self._digests: set[int] = set()
        # For each prefix, the sorted bounds of half-open ranges: start, stop, start, stop...
        self._bounds: dict[str, list[int]] = {}
        self._ranges = 0

    def __contains__(self, operation_id: str) -> bool:
        prefix, number = _split(operation_id)
        if number is None:
            return _digest(operation_id) in self._digests
        return bisect_right(self._bounds.get(prefix, ()), number) % 2 == 1

    def __len__(self) -> int:
        """How many names and ranges are held."""
        return len(self._digests) + self._ranges

    def add(self, operation_id: str) -> None:
        """Add an id, joining it to the ranges beside it."""
        prefix, number = _split(operation_id)
        if number is None:
            self._digests.add(_digest(operation_id))
            return
        bounds = self._bounds.setdefault(prefix, [])
        index = bisect_right(bounds, number)
        if index % 2 == 1:
            return
        joins_before = index > 0 and bounds[index - 1] == number
        joins_after = index < len(bounds) and bounds[index] == number + 1
        new = ([] if joins_before else [number]) + ([] if joins_after else [number + 1])
        bounds[index - joins_before : index + joins_after] = new
        self._ranges += 1 - joins_before - joins_after


def is_sequential(operation_id: str) -> bool:
    """Whether an id has the form "PREFIX.N"."""
    return _split(operation_id)[1] is not None


def _digest(operation_id: str) -> int:
    """Takes the same small room however long the id."""
    return int.from_bytes(blake2b(operation_id.encode(), digest_size=15).digest())


def _split(operation_id: str) -> tuple[str, int | None]:
    prefix, dot, digits = operation_id.rpartition(".")
    # "a.01" is another id than "a.1".
    if dot and digits.isdecimal() and str(number := int(digits)) == digits:
        return prefix, number
    return operation_id, None
