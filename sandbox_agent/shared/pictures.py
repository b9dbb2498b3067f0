"""The limits on a picture for a model, and the check that a picture keeps to them. Nothing is decoded."""

import struct

from sandbox_agent.wire import sandbox_pb2 as wire

MAX_SIDE = 2000
"""The default for the longer side, in pixels."""
MAX_BYTES = 3_750_000
"""With MAX_SIDE, what every provider accepts."""

_JPEG_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


def picture_limits(request: wire.ViewImage) -> tuple[int, int]:
    """The longest side and the most bytes that a request allows, with the defaults filled in."""
    return request.max_side or MAX_SIDE, min(request.max_bytes or MAX_BYTES, MAX_BYTES)


def picture_problem(request: wire.ViewImage, picture: wire.Picture) -> str | None:
    """What is wrong with the answer to a request, if anything, in words that complete "The picture"."""
    max_side, max_bytes = picture_limits(request)
    data, size = picture.data, (picture.width, picture.height)
    if identify(data) != (picture.media_type, *size) or not min(size):
        return "is not the picture that it claims to be"
    if max(size) > max_side:
        return f"is over {max_side:,} pixels wide or high"
    return f"is over {max_bytes:,} bytes" if len(data) > max_bytes else None


def identify(data: bytes) -> tuple[str, int, int] | None:
    """The media type, width and height in a picture's header. None unless PNG, GIF, JPEG or WebP."""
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
