"""Fetches a picture that the sandbox has decoded, and checks it without decoding it again."""

from dataclasses import dataclass, field

from harness.errors import UsageError
from harness.sandbox.transfer.operations import (
    BadContentError,
    OperationRunner,
    StrPath,
    perform,
    sandbox_path,
)
from sandbox_agent.shared.pictures import MAX_BYTES, MAX_SIDE, picture_problem
from sandbox_agent.wire import sandbox_pb2 as wire


@dataclass(frozen=True, slots=True)
class Picture:
    """A picture from a sandbox, in a format and size that models accept."""

    data: bytes = field(repr=False)
    media_type: str
    width: int
    height: int
    source_width: int
    source_height: int
    """The size of the file's own picture, upright, before any scaling."""
    first_frame: bool
    """The file has more frames or pages than this one."""


async def view_image(
    box: OperationRunner,
    path: StrPath,
    *,
    max_side: int | None = None,
    max_bytes: int | None = None,
    user: str | None = None,
) -> Picture:
    """Decode a picture file inside the sandbox, and return it scaled and encoded for a model.

    Args:
        path: The file. A relative path starts at the workdir.
        max_side: The most pixels on the longer side: 2,000 unless given.
        max_bytes: The largest encoded size: 3,750,000 unless given, which is also the most allowed.
        user: Whose permissions apply. By default the sandbox's user.

    Returns:
        A PNG, JPEG, GIF or WebP picture.

    Raises:
        OSError: The file could not be read.
        BadContentError: It is not a picture that can be shown.
    """
    path = sandbox_path(path)
    max_side = MAX_SIDE if max_side is None else max_side
    max_bytes = MAX_BYTES if max_bytes is None else max_bytes
    if not (0 < max_side <= 65_500 and 0 < max_bytes <= MAX_BYTES):
        raise UsageError(f"max_side is from 1 to 65,500, and max_bytes from 1 to {MAX_BYTES:,}.")
    request = wire.ViewImage(path=path, max_side=max_side, max_bytes=max_bytes)
    sent = (await perform(box, wire.Operation(view_image=request), path, user, kind="picture")).picture
    if problem := picture_problem(request, sent):
        raise BadContentError(f"The picture that the sandbox sent for {path} {problem}.")
    sizes = (sent.width, sent.height, sent.source_width, sent.source_height)
    return Picture(sent.data, sent.media_type, *sizes, sent.first_frame)
