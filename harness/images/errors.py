"""What goes wrong with images."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.errors import HarnessError


class ImageError(HarnessError):
    """An image or the runtime could not be found, built or moved."""

    retry_safe = True


@contextmanager
def as_image_errors(action: str, advice: str = "") -> Iterator[None]:
    """Reports what the engine refuses as an `ImageError`. An engine out of reach is the caller's affair."""
    from docker.errors import DockerException

    try:
        yield
    except DockerException as error:
        reason = str(getattr(error, "explanation", None) or error).strip().rstrip(".")
        raise ImageError(f"Cannot {action}: {reason}. {advice}".strip()) from error
