"""Makes glibc's allocator reuse the memory of large chunks, which speeds up the host's side of a transfer."""

from functools import cache

from sandbox_agent.shared.channel import WINDOW_BYTES


@cache
def expect_bulk() -> None:
    """Keep each chunk's memory from being given back and faulted in again, which costs more than the copying.

    glibc keeps free memory up to twice the largest block that it has seen freed, so this frees one large
    block. It overrides no setting and touches no page. With another C library it has no effect.
    """
    bytes(WINDOW_BYTES)
