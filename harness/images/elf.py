"""Strips 64-bit little-endian ELF binaries and changes their loader, with no binutils on the host."""

import struct
from collections.abc import Iterator

_SEGMENT_TABLE = struct.Struct("<32xQ14xHH")  # e_phoff, e_phentsize, e_phnum
_SEGMENT = struct.Struct("<I4xQ16xQ")  # p_type, p_offset, p_filesz
_SECTION_TABLE = (slice(40, 48), slice(60, 64))  # e_shoff; e_shnum and e_shstrndx
_PT_INTERP = 3


def stripped(binary: bytes) -> bytes:
    """Drop the symbols and debugging data, which lie past the last segment."""
    kept = bytearray(binary[: max(offset + size for _, offset, size in _segments(binary))])
    for field in _SECTION_TABLE:
        kept[field] = bytes(field.stop - field.start)
    return bytes(kept)


def with_loader(binary: bytes, loader: str) -> bytes:
    """Set the program's dynamic loader. The new path must fit where the old one was."""
    [(offset, size)] = [(offset, size) for kind, offset, size in _segments(binary) if kind == _PT_INTERP]
    if len(loader) >= size:
        raise ValueError(f"{loader} is longer than the {size - 1} bytes that the binary has for it")
    return binary[:offset] + loader.encode().ljust(size, b"\0") + binary[offset + size :]


def _segments(binary: bytes) -> Iterator[tuple[int, int, int]]:
    start, size, count = _SEGMENT_TABLE.unpack_from(binary)
    for index in range(count):
        yield _SEGMENT.unpack_from(binary, start + index * size)
