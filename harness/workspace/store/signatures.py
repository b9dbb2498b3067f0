"""Decides when a file's signature can stand for its content."""

import os
from collections.abc import Mapping

from sandbox_agent.shared.files.names import tick

Signature = tuple[int, int, int, int]
"""A file's mode, size, and times of modification and of change in nanoseconds."""
Listing = Mapping[bytes, Signature]

UNSETTLED: Signature = (0, 0, 0, 0)
"""Matches no file, which is therefore read again."""


def signature_of(status: os.stat_result) -> Signature:
    return status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def differences(known: Listing, listing: Listing) -> tuple[set[bytes], set[bytes]]:
    """The files that must be read, and those that have gone."""
    changed = {path for path, signature in listing.items() if known.get(path) != signature}
    return changed, {path for path in known if path not in listing}


class Ticks:
    """Marks the files that could be written again and keep their signature. Callers pass the time.

    The sandbox's clock is unknown, but it had reached the newest change time in a listing. So only
    files with that very time are in doubt, and only until a tick has passed since it was first seen.
    """

    def __init__(self) -> None:
        self._newest = 0
        self._first_seen = 0

    def settle(self, listing: Listing, now_ns: int) -> dict[bytes, Signature]:
        """`now_ns` is a moment after the listing was made, and before its files were read."""
        newest = max((signature[3] for signature in listing.values()), default=0)
        if newest != self._newest:
            self._newest, self._first_seen = newest, now_ns
        if now_ns - self._first_seen > tick(newest):
            return dict(listing)
        # A backdated file, as each is when it has just been copied in, gets a new time from any write.
        recent = newest - tick(newest)
        return {p: UNSETTLED if s[3] == newest and s[2] >= recent else s for p, s in listing.items()}
