"""Reads and writes one file: a small one in a single round trip, a large one as a stream."""

import io
from collections.abc import AsyncIterable

from harness.sandbox.transfer.operations import (
    OperationRunner,
    StrPath,
    capped,
    check_mode,
    perform,
    require_within,
    sandbox_path,
    slices,
)
from sandbox_agent.shared.allocator import expect_bulk
from sandbox_agent.wire import sandbox_pb2 as wire

INLINE_BYTES = 512 << 10
"""The most that travels in the control stream, where more would hold up commands."""
MAX_READ_BYTES = 1 << 30


async def read_file(
    box: OperationRunner, path: StrPath, *, user: str | None = None, max_bytes: int = MAX_READ_BYTES
) -> bytes:
    """Read a whole file of the sandbox.

    Args:
        path: The file. A relative path starts at the workdir.
        user: Whose permissions apply. By default the sandbox's user.
        max_bytes: The most to accept: 1 GiB unless given.

    Returns:
        Its content.

    Raises:
        OSError: As a local read would raise, such as FileNotFoundError.
        TooLargeError: The file is larger than `max_bytes`.
    """
    path = sandbox_path(path)
    request = wire.ReadFile(path=path, max_bytes=INLINE_BYTES)
    start = (await perform(box, wire.Operation(read_file=request), path, user, kind="file")).file
    data = start.data
    require_within(len(data), max_bytes, path)
    if not start.truncated:
        return data
    expect_bulk()
    content = io.BytesIO()

    async def keep(chunk: bytes) -> None:
        content.write(chunk)

    # From the start again, so that the bytes are all of one file even if it was replaced meanwhile.
    sink = capped(keep, max_bytes, path)
    await perform(box, wire.Operation(read_file=request), path, user, kind="file", sink=sink)
    return content.getvalue()


async def write_file(
    box: OperationRunner,
    path: StrPath,
    data: bytes | bytearray | memoryview | str | AsyncIterable[bytes],
    *,
    mode: int | None = None,
    user: str | None = None,
) -> None:
    """Write a file in the sandbox, making missing parents. It changes only once all content has arrived.

    Args:
        path: The file. A relative path starts at the workdir, and a symbolic link is followed.
        data: Bytes, text to write as UTF-8, or an async iterable of bytes.
        mode: Its permissions. By default an existing file keeps its own, and a new one gets 0o644.
        user: Whose permissions apply, and who owns a new file. By default the sandbox's user.

    Raises:
        OSError: As a local write would raise, such as PermissionError.
    """
    path = sandbox_path(path)
    operation = wire.Operation(write_file=wire.WriteFile(path=path, mode=check_mode(mode)))
    source = None
    if isinstance(data, AsyncIterable):
        source = data
    elif len(view := memoryview(data.encode() if isinstance(data, str) else data).cast("B")) > INLINE_BYTES:
        source = slices(view)
    else:
        operation.input = bytes(view)
    if source is not None:
        expect_bulk()
    await perform(box, operation, path, user, source=source)
