"""Suits glibc's allocator to bulk data. With any other C library these do nothing."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from sandbox_agent.channel import WINDOW_BYTES, Channel
from sandbox_agent.users import libc

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def use_one_arena() -> None:
    """Call before any thread starts. Memory at the top of a thread's own arena cannot be given back."""
    if _is_glibc():
        libc().mallopt(_M_ARENA_MAX, 1)


@contextmanager
def reusing_memory(stream: Channel | None) -> Iterator[None]:
    """Each chunk's memory would be given back and faulted in again, at more cost than the copying."""
    if stream is None or not _is_glibc():
        yield
        return
    libc().mallopt(_M_MMAP_THRESHOLD, 8 << 20)
    libc().mallopt(_M_TRIM_THRESHOLD, 16 << 20)
    try:
        yield
    finally:
        if stream.size > WINDOW_BYTES:
            # A little later, when the host has the last chunks.
            asyncio.get_running_loop().call_later(1, libc().malloc_trim, 0)


def _is_glibc() -> bool:
    return hasattr(libc(), "gnu_get_libc_version")
