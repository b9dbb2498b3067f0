"""The end of one stream of a resource's output, and its readers' claims on it."""

import asyncio
import math
from contextlib import suppress
from typing import NamedTuple

from sandbox_agent.shared.budget import ByteBudget
from sandbox_agent.shared.failure import OperationFailedError
from sandbox_agent.shared.resources import MAX_READ_BYTES
from sandbox_agent.wire import sandbox_pb2 as wire

LEAST_BYTES = 64 << 10
"""What each stream may keep outside the budget."""
MAX_READERS = 64


class _Claim(NamedTuple):
    offset: int
    expires: float


class OutputTail:
    """Keeps the last bytes of a stream, and drops none that a reader has claimed.

    It is `full` while the claimed bytes take all its room, and the writer should then wait.

    Attributes:
        size: The offset of the next byte: all that was written, kept or not.
    """

    def __init__(self, budget: ByteBudget) -> None:
        self._clock = asyncio.get_running_loop().time
        self._budget = budget
        self._capacity = LEAST_BYTES
        self._kept = bytearray()
        self._claims: dict[int, _Claim] = {}
        self._claims_changed = asyncio.Event()
        self.size = 0

    @property
    def full(self) -> bool:
        """Whether the writer should wait for a reader."""
        return self._claimed_bytes() >= self._capacity

    async def room(self) -> None:
        """Wait until the slowest reader has moved on, or its claim has expired."""
        while self.full:
            self._claims_changed.clear()
            expires = min(claim.expires for claim in self._claims.values())
            with suppress(TimeoutError):
                async with asyncio.timeout_at(expires if expires < math.inf else None):
                    await self._claims_changed.wait()

    def append(self, data: bytes) -> None:
        """Add bytes even if it is full, and drop the oldest that nobody has claimed."""
        self._kept += data
        self.size += len(data)
        while self._capacity < min(len(self._kept), MAX_READ_BYTES) and self._budget.take(LEAST_BYTES):
            self._capacity += LEAST_BYTES
        del self._kept[: -max(self._capacity, self._claimed_bytes())]

    def read(self, offset: int, limit: int = MAX_READ_BYTES) -> tuple[int, bytes]:
        """Return what is kept from an offset on, up to a limit, and the offset where it starts."""
        first = self.size - len(self._kept)
        skip = max(0, offset - first)
        return first + skip, bytes(self._kept[skip : skip + limit])

    def claim(self, reader: int, offset: int, seconds: float) -> None:
        """Replace a reader's claim. Raises OperationFailedError if the stream has too many readers."""
        self._drop_expired_claims()
        self._claims.pop(reader, None)
        if seconds:
            if len(self._claims) >= MAX_READERS:
                raise OperationFailedError(wire.FAILURE_KIND_LIMIT, f"{MAX_READERS} readers are attached.")
            self._claims[reader] = _Claim(offset, self._clock() + seconds)
        self._claims_changed.set()

    def leave_budget(self) -> None:
        """Stop counting against the budget. What is kept can still be read."""
        self._budget.used -= self._capacity - LEAST_BYTES
        self._budget = ByteBudget(0)

    def _claimed_bytes(self) -> int:
        self._drop_expired_claims()
        oldest = min((claim.offset for claim in self._claims.values()), default=self.size)
        return min(self.size - oldest, len(self._kept))

    def _drop_expired_claims(self) -> None:
        now = self._clock()
        self._claims = {reader: claim for reader, claim in self._claims.items() if claim.expires > now}
