"""`ApiError`, and the translation of every other error into one."""

import errno
import logging

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from harness.errors import HarnessError, UsageError
from harness.sandbox import (
    BadContentError,
    EngineError,
    NoSuchResourceError,
    OperationError,
    OperationInterruptedError,
    SandboxLostError,
    SandboxUnreachableError,
    TooLargeError,
)

logger = logging.getLogger(__name__)

_FILE_STATUSES = {
    errno.ENOENT: 404,
    errno.EEXIST: 409,
    errno.EACCES: 403,
    errno.EPERM: 403,
    errno.ENOSPC: 507,
}


class ApiError(HarnessError):
    """A request has failed. The client gets this HTTP status and message."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def unsupported(what: str) -> ApiError:
    """The error for something that E2B's cloud does, and this server does not."""
    return ApiError(501, f"Not supported by this server: {what}.")


def not_running() -> ApiError:
    """The error for a call into a sandbox that is paused or gone. The SDKs look for its first words."""
    return ApiError(502, "The sandbox was not found, or is paused")


def as_api_error(error: Exception) -> ApiError:
    """Say what a client is told of an error. What concerns only the operator goes to the log."""
    match error:
        case ApiError():
            return error
        case ValidationError():
            problem = error.errors()[0]
            place = ".".join(map(str, problem["loc"])) or "the body"
            if problem["type"] == "extra_forbidden":
                return unsupported(place)
            return ApiError(400, f"{place}: {problem['msg']}")
        case HTTPException():
            return ApiError(error.status_code, error.detail)
        case UsageError() | BadContentError() | ClientDisconnect():
            return ApiError(400, str(error))
        case TooLargeError():
            return ApiError(413, str(error))
        case NoSuchResourceError():
            return ApiError(404, "The process has ended")
        case SandboxLostError() | OperationInterruptedError():
            return ApiError(502, "The sandbox has stopped")
        case SandboxUnreachableError():
            return ApiError(502, "The sandbox does not answer")
        case OperationError():
            return ApiError(500, str(error))
        case OSError(errno=int(number)) if error.filename:
            return ApiError(_FILE_STATUSES.get(number, 400), f"{error.filename}: {error.strerror}")
    logger.error("A request failed: %s", error, exc_info=None if isinstance(error, HarnessError) else error)
    culprit = "engine" if isinstance(error, EngineError) else "server"
    return ApiError(500, f"The {culprit} failed. The server's log says why.")
