"""Builds the Failure result of an operation that could not be done."""

import os

from sandbox_agent.wire import sandbox_pb2 as wire

MAX_MESSAGE_CHARACTERS = 2000


class OperationFailedError(Exception):
    """Raised by a runner to end its operation with a Failure of this kind."""

    def __init__(self, kind: wire.FailureKind.ValueType, message: str) -> None:
        super().__init__(message)
        self.kind = kind


def failure(kind: wire.FailureKind.ValueType, message: str, errno: int = 0) -> wire.Result:
    """Return a Failure result, with its message cut to the protocol's limit."""
    # A message may quote a file name that is not UTF-8, which protobuf would refuse.
    text = message.encode(errors="replace").decode()[:MAX_MESSAGE_CHARACTERS]
    return wire.Result(failure=wire.Failure(kind=kind, message=text, errno=errno))


def failure_from(error: BaseException) -> wire.Result:
    """Return the Failure result for an exception that a runner raised."""
    match error:
        case OperationFailedError():
            return failure(error.kind, str(error))
        case OSError(errno=int(errno)):
            return failure(wire.FAILURE_KIND_OS_ERROR, error.strerror or os.strerror(errno), errno)
        case _:
            return failure(wire.FAILURE_KIND_INTERNAL, f"{type(error).__name__}: {error}")
