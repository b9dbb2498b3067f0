"""Runs the file operations behind transfers, and turns their failures into Python's errors."""

import errno
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Protocol

from harness.errors import HarnessError, UsageError
from harness.text import printable
from sandbox_agent.shared.failure import MAX_MESSAGE_CHARACTERS
from sandbox_agent.shared.files import CHUNK_BYTES
from sandbox_agent.wire import sandbox_pb2 as wire

StrPath = str | os.PathLike[str]
Sink = Callable[[bytes], Awaitable[None]]

# Maps Linux's error numbers to this host's. Up to 34 they are the same on every Unix, except 11.
_LINUX_ERRNO = {
    11: errno.EAGAIN,
    36: errno.ENAMETOOLONG,
    39: errno.ENOTEMPTY,
    40: errno.ELOOP,
    95: errno.EOPNOTSUPP,
    104: errno.ECONNRESET,
    110: errno.ETIMEDOUT,
    111: errno.ECONNREFUSED,
    116: errno.ESTALE,
    122: errno.EDQUOT,
}


class BadContentError(HarnessError):
    """A file is not the picture or the archive that it should be. The message says what it is."""


class TooLargeError(HarnessError):
    """A sandbox has more to send than the call allows."""

    retry_safe = True


class OperationRunner(Protocol):
    """What a transfer needs of a sandbox. `Sandbox` is one."""

    async def perform(
        self,
        operation: wire.Operation,
        *,
        source: AsyncIterable[bytes] | None = None,
        sink: Sink | None = None,
    ) -> wire.Result:
        """Run an operation to its end. Failures of files and of content are returned, not raised."""


def sandbox_path(path: StrPath) -> str:
    """Return a path as text. Raises UsageError if it is not UTF-8 or holds a NUL."""
    text = os.fspath(path)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UsageError(f"The path {text!r} is not valid UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"The path {text!r} holds a NUL character.")
    return text


async def perform(
    box: OperationRunner,
    operation: wire.Operation,
    path: str,
    user: str | None,
    *,
    kind: str = "done",
    source: AsyncIterable[bytes] | None = None,
    sink: Sink | None = None,
) -> wire.Result:
    """Run an operation on `path` as `user`, and return its result, which must be of this `kind`.

    Raises:
        OSError: The sandbox reported this error for the file.
        BadContentError: The content is at fault, or the result is of another kind.
    """
    operation.user = user or ""
    result = await box.perform(operation, source=source, sink=sink)
    if result.WhichOneof("kind") == kind:
        return result
    if result.failure.kind == wire.FAILURE_KIND_OS_ERROR:
        raise os_error(result.failure, path)
    raise BadContentError(
        _message(result.failure) or f"The sandbox gave the wrong kind of answer for {path}."
    )


def os_error(failure: wire.Failure, path: str | None) -> OSError:
    """This host's OSError for one that the sandbox reported."""
    number = _LINUX_ERRNO.get(failure.errno, failure.errno if 0 < failure.errno <= 34 else errno.EIO)
    return OSError(number, _message(failure) or os.strerror(number), path)


def _message(failure: wire.Failure) -> str:
    """It may reach a terminal."""
    return printable(failure.message[:MAX_MESSAGE_CHARACTERS], "\ufffd")


def check_mode(mode: int | None) -> int | None:
    """Return permissions unchanged. Raises UsageError if they are out of range."""
    if mode is not None and not 0 <= mode <= 0o7777:
        raise UsageError(f"A mode is from 0 to 0o7777, not {mode:#o}.")
    return mode


async def slices(data: bytes | memoryview) -> AsyncIterator[bytes]:
    """Yield data in chunks of a size fit to stream."""
    for start in range(0, len(data), CHUNK_BYTES):
        yield bytes(data[start : start + CHUNK_BYTES])


def capped(sink: Sink, max_bytes: int, path: str) -> Sink:
    """Wrap a sink so that it raises TooLargeError once it is given more than `max_bytes` in all."""
    received = 0

    async def receive(chunk: bytes) -> None:
        nonlocal received
        received += len(chunk)
        require_within(received, max_bytes, path)
        await sink(chunk)

    return receive


def require_within(size: int, max_bytes: int, path: str) -> None:
    """Raise TooLargeError if `size` is over `max_bytes`."""
    if size > max_bytes:
        raise TooLargeError(f"{path} comes to more than {max_bytes:,} bytes. Pass a larger max_bytes.")
