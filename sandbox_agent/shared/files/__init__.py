"""Blocking work on files and archives, and the threads that run it. The host uses these too."""

CHUNK_BYTES = 1 << 20
"""The size in which bulk data is read and handed on."""


class ContentError(Exception):
    """The bytes are not the picture or the archive that was wanted. The message says what they are."""
