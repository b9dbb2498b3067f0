"""Puts protobuf messages into a stream of bytes, each after its length, and takes them out again."""

from collections.abc import Iterator

from google.protobuf.message import Message

MAX_FRAME_BYTES = 1 << 20
FRAME_ITEMS = 100
"""So many entries, each with two paths of the greatest length, fit in a frame."""
LENGTH_BYTES = 4


def frame(message: Message) -> bytes:
    """Return a message as it goes into a stream."""
    data = message.SerializeToString()
    return len(data).to_bytes(LENGTH_BYTES) + data


class FrameReader:
    """Cuts a stream into its messages, however it arrives in chunks."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def read(self, chunk: bytes) -> Iterator[bytes]:
        """Yield each message that this chunk completes. Raises ValueError if one is too long."""
        held = self.unfinished
        held += chunk
        while len(held) >= LENGTH_BYTES:
            if (length := int.from_bytes(held[:LENGTH_BYTES])) > MAX_FRAME_BYTES:
                raise ValueError("A frame is too long.")
            if len(held) < (end := LENGTH_BYTES + length):
                return
            message = bytes(held[LENGTH_BYTES:end])
            del held[:end]
            yield message
