"""Limits how many operations of one kind run at once."""

from sandbox_agent.shared.failure import OperationFailedError
from sandbox_agent.wire import sandbox_pb2 as wire


class Quota:
    """A `with` block takes one of `limit` places, or raises OperationFailedError if none is free."""

    def __init__(self, limit: int, plural: str) -> None:
        self._free = limit
        self._refusal = f"{limit} {plural} are open, which is the limit. Close one first."

    def __enter__(self) -> None:
        if not self._free:
            raise OperationFailedError(wire.FAILURE_KIND_LIMIT, self._refusal)
        self._free -= 1

    def __exit__(self, *_: object) -> None:
        self._free += 1
