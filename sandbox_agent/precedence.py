"""Holds bulk data back for a moment when an operation begins, so that a quick one has the machine to itself.

It would otherwise wait for a chunk at each of a dozen passes of the two event loops, and for a core. Those
are shared by all of a process's streams, so there is one pause for the process.
"""

import asyncio
import time

PAUSE_SECONDS = 0.004
"""Enough for a quick command, and for the start of the shell that waits for the next."""
BULK_BYTES = 128 << 10
"""Smaller pieces are quick to move, and someone may be waiting for each."""

_pause_end = 0.0


def claim() -> None:
    """An operation with no stream begins. Pauses stand apart, so bulk data has at least half of the time."""
    global _pause_end
    if (now := time.monotonic()) >= _pause_end + PAUSE_SECONDS:
        _pause_end = now + PAUSE_SECONDS


def delay(size: int) -> float:
    """How many seconds a piece of this size should wait."""
    return max(0.0, _pause_end - time.monotonic()) if size >= BULK_BYTES else 0.0


async def give_way(size: int) -> None:
    if seconds := delay(size):
        await asyncio.sleep(seconds)
