"""What is known of one operation so far, built up from its updates."""

from typing import Self

from sandbox_agent.shared.output import OutputBuffer
from sandbox_agent.wire import sandbox_pb2 as wire


class OperationState:
    """An operation's start, output and result, as its submitter has seen them.

    It keeps no more output than the operation asked for, whatever the sandbox sends.

    Attributes:
        operation: What was submitted.
        started: The command's pid and log path, once it has started.
        stdout: The head and tail of the command's stdout.
        stderr: The head and tail of the command's stderr.
        result: None until the operation has ended.
    """

    __slots__ = ("operation", "result", "started", "stderr", "stdout")

    def __init__(self, operation: wire.Operation) -> None:
        command = operation.command
        self.operation = operation
        self.started: wire.Started | None = None
        self.stdout = OutputBuffer(command.head_bytes, command.tail_bytes)
        self.stderr = OutputBuffer(command.head_bytes, command.tail_bytes)
        self.result: wire.Result | None = None

    @classmethod
    def of(cls, operation: wire.Operation, *updates: wire.Update) -> Self:
        """Return the state of an operation after these updates."""
        state = cls(operation)
        for update in updates:
            state.apply(update)
        return state

    def apply(self, update: wire.Update) -> None:
        """Add an update to the state. Output that has been seen before is ignored."""
        if update.HasField("started"):
            self.started = update.started
        for output in update.output:
            buffer = self.stderr if output.stream == wire.STREAM_STDERR else self.stdout
            buffer.place(output.offset, output.data)
        if update.HasField("result"):
            self.result = update.result
            self.stdout.place(self.result.command.stdout_bytes, b"")
            self.stderr.place(self.result.command.stderr_bytes, b"")

    def snapshot(self) -> wire.Update:
        """Return one update from which this state can be rebuilt."""
        output = [
            wire.Output(stream=stream, offset=offset, data=data)
            for stream, buffer in ((wire.STREAM_STDOUT, self.stdout), (wire.STREAM_STDERR, self.stderr))
            for offset, data in buffer.pieces()
        ]
        return wire.Update(id=self.operation.id, started=self.started, output=output, result=self.result)
