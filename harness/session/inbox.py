"""Lets each input through once."""

from collections.abc import Iterable

from harness.session.inputs import Input


class Inbox:
    """Lives in memory. What it has seen is refilled from history when a session is resumed."""

    def __init__(self, seen: Iterable[str]) -> None:
        self._seen = set(seen)
        self._waiting: list[Input] = []

    def __len__(self) -> int:
        return len(self._waiting)

    def admit(self, arrival: Input) -> bool:
        """Whether the input is new. It is not from now on."""
        new = arrival.id not in self._seen
        self._seen.add(arrival.id)
        return new

    def offer(self, arrival: Input) -> None:
        if self.admit(arrival):
            self._waiting.append(arrival)

    def take(self) -> list[Input]:
        taken, self._waiting = self._waiting, []
        return taken
