"""The errors that a model adapter raises, one class for each way to recover. No message holds a key."""

from harness.errors import HarnessError


class ModelError(HarnessError):
    """A request to the model failed, and will not be retried."""

    retry_safe = True


class ModelAccessError(ModelError):
    """The key, the quota or the model's name is at fault, so every request will fail alike."""


class RequestRefusedError(ModelError):
    """The provider refuses this request for what it holds, and may accept it after a context reset."""


class ContextOverflowError(RequestRefusedError):
    """The request is too large for the model. The session recovers by shrinking its context."""

    def __init__(self, message: str, window: int | None = None) -> None:
        super().__init__(message)
        self.window = window
        """The model's window in tokens, if the provider named it."""


class PicturesRefusedError(RequestRefusedError):
    """The provider refuses the request's pictures. The session recovers by leaving them out."""


class HistoryRefusedError(RequestRefusedError):
    """The provider refuses something in the messages. The session retries with simpler ones."""
