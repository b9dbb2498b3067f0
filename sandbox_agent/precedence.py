"""Holds bulk data back for a moment when an operation begins, so that a quick one has the machine to itself.

It would otherwise wait for a chunk at each of a dozen passes of the two event loops, and for a core. Those
are shared by all of a process's streams, so there is one pause for the process.
"""

import asyncio
import time

PAUSE_SECONDS = 0.004
"""Enough for a quick command, and for the start of the shell that waits for the next."""
BULK_BYTES = 4 << 20
"""A stream is bulk data once it has moved this much. A shorter one is a quick operation itself."""

_pause_end = 0.0


def claim() -> None:
    """An operation with no stream begins. Pauses stand apart, so bulk data has at least half of the time."""
    global _pause_end
    if (now := time.monotonic()) >= _pause_end + PAUSE_SECONDS:
        _pause_end = now + PAUSE_SECONDS


def delay(moved: int) -> float:
    """How many seconds a stream that has moved so many bytes should wait."""
    return max(0.0, _pause_end - time.monotonic()) if moved >= BULK_BYTES else 0.0


async def give_way(moved: int) -> None:
    if seconds := delay(moved):
        await asyncio.sleep(seconds)
