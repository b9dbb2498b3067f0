"""A model's failures, sorted by what to do about them. No message holds a key."""

from harness.errors import HarnessError


class ModelError(HarnessError):
    """The request failed, and retrying is over: stop, and give the reason."""

    retry_safe = True


class ModelAccessError(ModelError):
    """The key, the quota or the model's name is at fault, so every request will fail alike."""


class ContextOverflowError(ModelError):
    """The request is too large: shrink the context."""

    def __init__(self, message: str, window: int | None = None) -> None:
        super().__init__(message)
        self.window = window
        """The model's window in tokens, if the provider named it."""


class PicturesRefusedError(ModelError):
    """The provider will not take the pictures in the request: leave them out."""


class HistoryRefusedError(ModelError):
    """The provider objects to something in the messages: send them in a plainer form."""
