"""Raises the limit on open files, which is often 256 or 1,024, so that many sandboxes fit under it."""

import resource

from harness.errors import UsageError

_FOR_EACH = 16
"""A session at rest holds less than half of this. The rest is for transfers and for git's pipes."""
_FOR_THE_REST = 256


def raise_file_limit(sandboxes: int) -> None:
    """Raise this process's soft limit on open files to what this many sandboxes need. It is never lowered.

    Raises:
        UsageError: The hard limit is too low.
    """
    needed = _FOR_THE_REST + _FOR_EACH * sandboxes
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
    except (ValueError, OSError, OverflowError):
        raise UsageError(
            f"{sandboxes} sandboxes at once need room for {needed} open files, which is over this process's "
            f"hard limit of {hard}. Run fewer at once, or raise `ulimit -Hn`."
        ) from None
