"""Remembers the ids of operations whose results are gone, so that none runs again."""

from bisect import bisect_right


class SpentIds:
    """A set in which ids that count up, "PREFIX.N", take the room of one."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        # For each prefix, the sorted bounds of half-open ranges: start, stop, start, stop...
        self._bounds: dict[str, list[int]] = {}

    def __contains__(self, operation_id: str) -> bool:
        prefix, number = _split(operation_id)
        if number is None:
            return operation_id in self._names
        return bisect_right(self._bounds.get(prefix, ()), number) % 2 == 1

    def __len__(self) -> int:
        """How many names and ranges are held."""
        return len(self._names) + sum(map(len, self._bounds.values())) // 2

    def add(self, operation_id: str) -> None:
        prefix, number = _split(operation_id)
        if number is None:
            self._names.add(operation_id)
            return
        bounds = self._bounds.setdefault(prefix, [])
        index = bisect_right(bounds, number)
        if index % 2 == 1:
            return
        joins_before = index > 0 and bounds[index - 1] == number
        joins_after = index < len(bounds) and bounds[index] == number + 1
        new = ([] if joins_before else [number]) + ([] if joins_after else [number + 1])
        bounds[index - joins_before : index + joins_after] = new


def _split(operation_id: str) -> tuple[str, int | None]:
    prefix, dot, digits = operation_id.rpartition(".")
    # "a.01" is another id than "a.1".
    if dot and digits.isdecimal() and str(number := int(digits)) == digits:
        return prefix, number
    return operation_id, None
