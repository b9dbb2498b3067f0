"""Turns a command and its options into an operation, and the operation's result into a `Completed`."""

import errno
import hashlib
import math
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypedDict

from harness.errors import UsageError
from harness.sandbox.transfer.operations import slices
from sandbox_agent.shared.output import OutputBuffer
from sandbox_agent.wire import sandbox_pb2 as wire

Command = str | Sequence[str | os.PathLike[str]]
"""A script for the sandbox's shell, or an argv that runs with no shell."""

DEFAULT_TIMEOUT = 1800.0
DEFAULT_MAX_OUTPUT = 16 << 20
LARGEST_MAX_OUTPUT = 256 << 20
INLINE_INPUT = 1 << 20


class CommandOptions(TypedDict, total=False):
    """The keyword arguments that `Sandbox.run` and `Sandbox.start` share. Each is optional."""

    cwd: str | os.PathLike[str] | None
    """The working directory. A relative path starts at the sandbox's workdir."""
    env: Mapping[str, str] | None
    """Environment variables, which override the sandbox's."""
    user: str | None
    """NAME or UID, with or without ":GROUP". By default the sandbox's user."""
    timeout: float | None
    """Seconds until the command and all its descendants are killed: 30 minutes unless given. None: never."""
    merge_output: bool
    """Send stderr to stdout, in the order written."""
    max_output: int
    """The bytes kept of each stream, half from its start and half from its end: 16 MiB unless given."""


@dataclass(frozen=True, slots=True)
class Completed:
    """How a command ended, and what it printed."""

    exit_code: int
    """As a shell gives it: 128 + n after signal n, 127 for a missing program, 126 for one that cannot run."""
    stdout: bytes
    stderr: bytes
    timed_out: bool = False
    """It was killed because its `timeout` passed."""
    cancelled: bool = False
    """It was killed because it was cancelled."""
    signal: int | None = None
    """The signal that killed it, if one did."""
    spawn_errno: int | None = None
    """Set if the process never started. `spawn_path` is then the program or the folder at fault."""
    spawn_path: str = ""
    out_of_memory: bool = False
    """It ran into the sandbox's limit on memory."""
    out_of_processes: bool = False
    """It ran into the sandbox's limit on processes."""
    stdout_dropped: int = 0
    """How many bytes are missing from the middle of `stdout`."""
    stderr_dropped: int = 0
    """The same for `stderr`."""
    duration: float = 0.0
    """In seconds."""
    shell_exited: bool = False
    """The lasting shell that ran it has exited, or had to be killed. It takes no more scripts."""

    @property
    def spawn_error(self) -> str:
        """Why the process never started, as a shell would say it; empty if it did."""
        return "" if self.spawn_errno is None else f"{self.spawn_path}: {os.strerror(self.spawn_errno)}"

    @property
    def truncated(self) -> bool:
        """Whether any output was dropped to keep within `max_output`."""
        return bool(self.stdout_dropped or self.stderr_dropped)

    @classmethod
    def of(cls, result: wire.CommandResult, stdout: OutputBuffer, stderr: OutputBuffer) -> Self:
        """Make one from the agent's result and the output that was collected."""
        match end := result.WhichOneof("end"):
            case "exit_code":
                exit_code = result.exit_code
            case "signal":
                exit_code = 128 + result.signal
            case _:
                exit_code = 127 if result.spawn_errno == errno.ENOENT else 126
        return cls(
            exit_code,
            stdout.content,
            stderr.content,
            result.timed_out,
            result.cancelled,
            result.signal if end == "signal" else None,
            result.spawn_errno if end == "spawn_errno" else None,
            result.spawn_path,
            result.out_of_memory,
            result.out_of_processes,
            stdout.dropped,
            stderr.dropped,
            result.duration_seconds,
            result.shell_exited,
        )


def command_operation(
    program: Command,
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
    user: str | None = None,
    timeout: float | None = DEFAULT_TIMEOUT,
    merge_output: bool = False,
    max_output: int = DEFAULT_MAX_OUTPUT,
) -> wire.Operation:
    """Build the operation that runs a command. Raises UsageError for a bad argument."""
    if timeout is not None and not timeout > 0:
        raise UsageError(f"timeout must be above zero, or None for no limit; got {timeout!r}.")
    if not 0 <= max_output <= LARGEST_MAX_OUTPUT:
        raise UsageError("max_output is at most 256 MiB. For more, stream the output with start().")
    operation = wire.Operation()
    command = operation.command
    try:
        if isinstance(program, str):
            command.script = program
        else:
            command.argv.SetInParent()
            command.argv.arguments.extend(os.fspath(argument) for argument in program)
        if cwd:
            command.cwd = os.fspath(cwd)
        if env:
            command.env.update(env)
        if user is not None:
            operation.user = user
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"A command is a string or a list of strings, and its cwd, env and user are valid text: {error}"
        ) from error
    if timeout and timeout != math.inf:
        command.timeout_seconds = timeout
    command.merge_output = merge_output
    command.tail_bytes = max_output // 2
    command.head_bytes = max_output - max_output // 2
    return operation


def input_bytes(stdin: bytes | str) -> bytes:
    """Return a command's input as bytes. Raises UsageError if it is neither bytes nor valid text."""
    try:
        return stdin.encode() if isinstance(stdin, str) else b"".join([stdin])
    except (TypeError, ValueError):
        raise UsageError("A command's input is bytes, or text that UTF-8 can encode.") from None


def set_input(
    operation: wire.Operation, stdin: bytes | str, *, named: bool = False
) -> AsyncIterator[bytes] | None:
    """Put a short input in the operation and return None, or return a long one as chunks to stream.

    A `named` operation gets the digest of a long input, so that its id cannot be reused with another.
    """
    data = input_bytes(stdin)
    if len(data) <= INLINE_INPUT:
        operation.input = data
        return None
    operation.streamed_input = True
    if named:
        operation.input_digest = hashlib.sha256(data).digest()
    return slices(data)
