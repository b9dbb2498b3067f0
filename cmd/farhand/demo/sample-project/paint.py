"""Turns depths into a PNG."""

import json
import struct
import sys
import zlib
from functools import cache
from pathlib import Path

from palette import colour


def chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def png(rows: list[list[float]]) -> bytes:
    pixel = cache(lambda depth: bytes(colour(depth)))
    header = struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 2, 0, 0, 0)
    pixels = zlib.compress(b"".join(b"\0" + b"".join(map(pixel, row)) for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(png(json.loads(Path(sys.argv[1]).read_text())))
    print(f"Painted {sys.argv[2]}")
