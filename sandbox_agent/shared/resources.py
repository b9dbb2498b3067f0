"""The limits of named resources, which the agent enforces and the host relies on."""

from sandbox_agent.wire import sandbox_pb2 as wire

MAX_RESOURCES = 256
MAX_NAME_CHARACTERS = 128
MAX_INPUT_BYTES = 256 << 10
MAX_PAUSES = 20
MAX_READ_BYTES = 1 << 20
MAX_TERMINAL_SIDE = 1000
MAX_SCREEN_CHARACTERS = 32_000
MAX_ANSWERS = 16
"""To the queries in one piece of output. A program that waits for an answer has asked last."""


def is_valid_name(name: str) -> bool:
    """Whether a resource may have this name."""
    return 0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()


def is_valid_size(size: wire.TerminalSize) -> bool:
    """Whether a terminal may have this size."""
    return 0 < size.columns <= MAX_TERMINAL_SIDE and 0 < size.rows <= MAX_TERMINAL_SIDE


def read_offsets(use: wire.UseProcess) -> dict[wire.Stream.ValueType, int]:
    """The streams that an operation reads, and from where."""
    offsets = {}
    if use.HasField("stdout_offset"):
        offsets[wire.STREAM_STDOUT] = use.stdout_offset
    if use.HasField("stderr_offset"):
        offsets[wire.STREAM_STDERR] = use.stderr_offset
    return offsets
