"""Fetches copies of a sandbox's files into a staging folder on the host."""

import os
import stat
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from harness.concurrency import finish_in_thread, in_thread
from harness.errors import UsageError
from harness.sandbox import Sandbox, transfer
from harness.workspace.select import rules
from harness.workspace.store.compaction import scratch_folder

T = TypeVar("T")

Copies = Mapping[bytes, bytes]
"""Where on the host the copy of each of a sandbox's files is."""


@asynccontextmanager
async def fetching(
    box: Sandbox, folder: str, paths: Collection[bytes], under: Path, max_bytes: int = rules.MAX_TOTAL_BYTES
) -> AsyncIterator[dict[bytes, bytes]]:
    """Yields where the copy of each path in the sandbox's `folder` is. Those that vanished are missing.

    The copies lie in a temporary folder in `under`, and last as long as the block.
    """
    if not paths:
        yield {}
        return
    staging = scratch_folder(under)
    try:
        copies: dict[bytes, bytes] = {}
        for number, batch in enumerate(_distinct_in_any_case(paths)):
            destination = f"{staging.name}/{number}"
            call = partial(transfer.fetch_members, box, folder, batch, destination, max_bytes=max_bytes)
            with suppress(FileNotFoundError):  # The folder itself has gone.
                arrived = await retry_as_root(call)
                copies |= await in_thread(_locate, os.fsencode(destination), arrived)
        yield copies
    finally:
        await finish_in_thread(staging.cleanup)


async def retry_as_root(call: Callable[..., Awaitable[T]]) -> T:
    """Makes a transfer, and again as root if the sandbox's user may not. Not every engine has a root."""
    try:
        return await call()
    except PermissionError:
        with suppress(UsageError):
            return await call(user="0")
        raise


def _distinct_in_any_case(paths: Iterable[bytes]) -> list[list[bytes]]:
    """Splits paths into batches that keep `README` and `readme` apart, which some hosts take for one file."""
    seen: Counter[str] = Counter()
    batches = defaultdict(list)
    for path in paths:
        batches[seen[rules.folded(path)]].append(path)
        seen[rules.folded(path)] += 1
    return list(batches.values())


def _locate(folder: bytes, paths: Iterable[bytes]) -> dict[bytes, bytes]:
    copies = {path: folder + b"/" + path for path in paths}
    return {path: copy for path, copy in copies.items() if not stat.S_ISDIR(os.lstat(copy).st_mode)}
