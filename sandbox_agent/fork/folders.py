"""Records the inode of each of the image's folders, where those can be renamed.

A rename leaves the times of a folder's content alone. So a changed folder is taken for the image's only if it
has the inode that was recorded for its path. Any other is copied whole.
"""

import os
from collections.abc import Iterator
from contextlib import suppress

from sandbox_agent.fork.origin import MARKER, StartTimes, open_marker
from sandbox_agent.fork.scope import Scope
from sandbox_agent.wire import sandbox_pb2 as wire


def record_folders(origin: StartTimes) -> None:
    """Add the record to the marker. Commands may run meanwhile: what they have changed is left out."""
    with open(MARKER, "ab", opener=open_marker) as marker:
        for path, inode in unchanged_folders(Scope(wire.ForkScope(), "/"), origin.first_start):
            marker.write(b"%d %s\0" % (inode, path))


def recorded_folders() -> dict[bytes, int]:
    """The inodes by path, as far as they have been recorded."""
    with suppress(OSError, ValueError), open(MARKER, "rb", opener=open_marker) as marker:
        records = marker.read().partition(b"\n")[2].split(b"\0")[:-1]
        return {path: int(inode) for inode, _, path in (record.partition(b" ") for record in records)}
    return {}


def unchanged_folders(scope: Scope, since: int) -> Iterator[tuple[bytes, int]]:
    """Yield the path and inode of each folder that is known to be where it was at the time `since`."""
    waiting = [b""]
    while waiting:
        parent = waiting.pop()
        with suppress(OSError), os.scandir(scope.absolute(parent)) as entries:
            for entry in entries:
                path = os.path.join(parent, entry.name)
                if entry.is_dir(follow_symlinks=False) and path not in scope.boundaries:
                    status = entry.stat(follow_symlinks=False)
                    if status.st_ctime_ns < since or path in scope.ancestors:
                        waiting.append(path)
                        yield path, status.st_ino
