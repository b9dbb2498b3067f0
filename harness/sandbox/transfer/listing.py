"""Lists the files under a folder of a sandbox."""

import asyncio
import os
import re
import stat
from collections.abc import Iterable
from typing import NamedTuple

from harness.sandbox.transfer.operations import (
    BadContentError,
    OperationRunner,
    StrPath,
    TooLargeError,
    capped,
    perform,
    sandbox_path,
)
from sandbox_agent.shared.files.listing import is_plain_relative
from sandbox_agent.wire import sandbox_pb2 as wire

MAX_FILES = 1_000_000
MAX_LISTING_BYTES = 256 << 20

_RECORD = re.compile(rb"([0-7]{1,7}) (\d{1,20}) (-?\d{1,30}) (-?\d{1,30}) (.{1,4096})", re.DOTALL)
_MAX_RECORD_BYTES = 4200
_SLICE_BYTES = 16 << 10


class FileStat(NamedTuple):
    """What a listing says of one file."""

    mode: int
    size: int
    mtime_ns: int
    ctime_ns: int


UNREADABLE = FileStat(0, 0, 0, 0)
EMPTY_FOLDER = FileStat(stat.S_IFDIR, 0, 0, 0)
SKIPPED_FOLDER = FileStat(stat.S_IFDIR, 1, 0, 0)


class Parsed:
    """A cache of the last listing's parsed records, since few change between listings of a directory."""

    def __init__(self) -> None:
        self.records: dict[bytes, tuple[bytes, FileStat]] = {}


async def list_files(
    box: OperationRunner,
    path: StrPath,
    *,
    skip_paths: Iterable[str | bytes] = (),
    skip_names: Iterable[str | bytes] = (),
    mark_unreadable: bool = False,
    mark_folders: bool = False,
    user: str | None = None,
    max_bytes: int = MAX_LISTING_BYTES,
    parsed: Parsed | None = None,
) -> dict[bytes, FileStat]:
    """Each regular file and link, by its relative path.

    With `mark_unreadable`, what the user may not read is UNREADABLE. With `mark_folders`, the listing also
    has each EMPTY_FOLDER and SKIPPED_FOLDER, and `skip_names` applies to folders only.
    """
    path = sandbox_path(path)
    malformed = BadContentError(f"The sandbox sent a malformed list of the files in {path}.")
    parsed = parsed or Parsed()
    earlier = parsed.records
    found: dict[bytes, tuple[bytes, FileStat]] = {}
    unfinished = b""

    def entry(record: bytes) -> tuple[bytes, FileStat]:
        if not (match := _RECORD.fullmatch(record)) or not is_plain_relative(match[5]):
            raise malformed
        return match[5], FileStat(int(match[1], 8), int(match[2]), int(match[3]), int(match[4]))

    async def parse(chunk: bytes) -> None:
        nonlocal unfinished
        # In short slices on the loop: a thread that never waits would keep the GIL for far longer.
        for start in range(0, len(chunk), _SLICE_BYTES):
            *records, unfinished = (unfinished + chunk[start : start + _SLICE_BYTES]).split(b"\0")
            for record in records:
                found[record] = earlier.get(record) or entry(record)
            if len(unfinished) > _MAX_RECORD_BYTES:
                raise malformed
            if len(found) > MAX_FILES:
                raise TooLargeError(f"{path} holds more than {MAX_FILES:,} files.")
            await asyncio.sleep(0)

    request = wire.ListFiles(
        path=path,
        skip_paths=map(os.fsencode, skip_paths),
        skip_names=map(os.fsencode, skip_names),
        mark_unreadable=mark_unreadable,
        mark_folders=mark_folders,
    )
    await perform(box, wire.Operation(list_files=request), path, user, sink=capped(parse, max_bytes, path))
    if unfinished:
        raise malformed
    parsed.records = found
    return dict(found.values())
