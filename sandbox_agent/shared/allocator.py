"""Suits glibc's allocator to bulk data. With any other C library these do nothing."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from sandbox_agent.process.users import libc
from sandbox_agent.shared.channel import WINDOW_BYTES, Channel

_M_ARENA_MAX = -8


def use_one_arena() -> None:
    """Call before any thread starts. Memory at the top of a thread's own arena cannot be given back."""
    if _is_glibc():
        libc().mallopt(_M_ARENA_MAX, 1)


@cache
def expect_bulk() -> None:
    """Keep each chunk's memory from being given back and faulted in again, which costs more than the copying.

    glibc keeps twice the largest block that it has seen freed. So this is safe in a host's process too: it
    overrides no setting, and touches no page.
    """
    bytes(WINDOW_BYTES)


@contextmanager
def reusing_memory(stream: Channel | None) -> Iterator[None]:
    """As `expect_bulk`, and give the memory back afterwards."""
    if stream is not None:
        expect_bulk()
    try:
        yield
    finally:
        if stream is not None and stream.size > WINDOW_BYTES and _is_glibc():
            # A little later, when the host has the last chunks.
            asyncio.get_running_loop().call_later(1, libc().malloc_trim, 0)


def _is_glibc() -> bool:
    return hasattr(libc(), "gnu_get_libc_version")
