"""The errors that a sandbox's calls raise. A command that fails is a result, not one of these."""

from harness.errors import HarnessError


class SandboxError(HarnessError):
    """The base class of errors about a sandbox or its engine."""


class EngineError(SandboxError):
    """The engine refused a request. No command ran."""

    retry_safe = True


class EngineUnavailableError(EngineError):
    """The engine is not running, or cannot be reached."""


class StartError(SandboxError):
    """The sandbox ended before it could take a command. Nothing of it is left."""

    retry_safe = True


class ArchitectureError(StartError):
    """The image is for a system or a processor that the engine cannot run."""


class MainProcessError(StartError):
    """The sandbox's entrypoint failed, or its health check does. The message has the end of their output.

    A new sandbox is removed. One that was restarted, or whose `main` was asked, is left as it is.
    """


class ServiceError(StartError):
    """A service of a group failed to start. The message has the end of its log.

    Attributes:
        service: Its name.
    """

    def __init__(self, service: str, reason: str) -> None:
        super().__init__(service, reason)
        self.service = service

    def __str__(self) -> str:
        return f"The service {self.service!r} did not start. {self.args[1]}"


class StartCommandError(SandboxError):
    """The command that starts a sandbox's services failed. The message has the end of its output."""


class SandboxLostError(SandboxError):
    """The sandbox has stopped or was removed. What was running in it may have run in part."""


class SandboxUnreachableError(SandboxError):
    """The sandbox may still have all its files, but is paused, does not answer, or cannot be started."""


class OperationError(SandboxError):
    """The sandbox is running, but refused an operation or gave no result for it."""


class OperationInterruptedError(OperationError):
    """The sandbox restarted or the handle was closed during an operation, which may have run in part."""


class ExpiredError(OperationError):
    """The command with this `id` has run, and its result is no longer kept."""


class IdConflictError(OperationError):
    """The `id` given to `run` belongs to another command. Nothing ran."""

    retry_safe = True


class NoSuchResourceError(OperationError):
    """No process, terminal or shell has this name. It may have been closed, or the sandbox restarted."""

    retry_safe = True


class NameTakenError(OperationError):
    """A process, terminal or shell of this name is still running. Nothing was started."""

    retry_safe = True


class NoMatchError(HarnessError, TimeoutError):
    """A terminal's screen did not show what was waited for. The message has the screen."""

    retry_safe = True
