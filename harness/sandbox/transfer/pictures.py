"""Fetches a picture that the sandbox has decoded, and checks it without decoding it again."""

import struct
from dataclasses import dataclass, field

from harness.errors import UsageError
from harness.sandbox.transfer.performer import BadContentError, Performer, StrPath, expect, sandbox_path
from sandbox_agent.pictures import MAX_BYTES, MAX_SIDE
from sandbox_agent.wire import sandbox_pb2 as wire

_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


@dataclass(frozen=True, slots=True)
class Picture:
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
    box: Performer,
    path: StrPath,
    *,
    max_side: int | None = None,
    max_bytes: int | None = None,
    user: str | None = None,
) -> Picture:
    path = sandbox_path(path)
    max_side = MAX_SIDE if max_side is None else max_side
    max_bytes = MAX_BYTES if max_bytes is None else max_bytes
    if not (0 < max_side <= 65_500 and 0 < max_bytes <= MAX_BYTES):
        raise UsageError(f"max_side is from 1 to 65,500, and max_bytes from 1 to {MAX_BYTES:,}.")
    request = wire.ViewImage(path=path, max_side=max_side, max_bytes=max_bytes)
    sent = expect(
        await box.perform(wire.Operation(view_image=request, user=user or "")), "picture", path
    ).picture
    data, size = sent.data, (sent.width, sent.height)
    if identify(data) != (sent.media_type, *size) or not 0 < min(size) <= max(size) <= max_side:
        raise BadContentError(f"What the sandbox sent for {path} is not the picture that it claims to be.")
    if len(data) > max_bytes:
        raise BadContentError(f"The picture that the sandbox sent for {path} is over {max_bytes:,} bytes.")
    return Picture(data, sent.media_type, *size, sent.source_width, sent.source_height, sent.first_frame)


def identify(data: bytes) -> tuple[str, int, int] | None:
    """The media type, width and height in a picture's header. No decoder sees a sandbox's bytes here."""
    try:
        if data.startswith(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"):
            width, height = struct.unpack_from(">II", data, 16)
            return "image/png", width, height
        if data.startswith((b"GIF87a", b"GIF89a")):
            width, height = struct.unpack_from("<HH", data, 6)
            return "image/gif", width, height
        if data.startswith(b"\xff\xd8\xff"):
            return "image/jpeg", *_jpeg_size(data)
        if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
            return "image/webp", *_webp_size(data)
    except (struct.error, ValueError):
        pass
    return None


def _jpeg_size(data: bytes) -> tuple[int, int]:
    position = 2
    for _ in range(4096):
        position = data.index(b"\xff", position)
        marker, length = struct.unpack_from(">xBH", data, position)
        if marker in _JPEG_FRAME_MARKERS:
            height, width = struct.unpack_from(">HH", data, position + 5)
            return width, height
        position += 1 if marker in (0, 0xFF) else 2 + length
    raise ValueError("no frame")


def _webp_size(data: bytes) -> tuple[int, int]:
    match data[12:16]:
        case b"VP8 ":
            width, height = struct.unpack_from("<HH", data, 26)
            return width & 0x3FFF, height & 0x3FFF
        case b"VP8L":
            (bits,) = struct.unpack_from("<I", data, 21)
            return (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
        case _:
            return int.from_bytes(data[24:27], "little") + 1, int.from_bytes(data[27:30], "little") + 1
