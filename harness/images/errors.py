"""`ImageError`, and the translation of docker-py's errors into it."""

from collections.abc import Iterator
from contextlib import contextmanager

from harness.errors import HarnessError


class ImageError(HarnessError):
    """An image or the runtime could not be found, built or moved."""

    retry_safe = True


@contextmanager
def as_image_errors(action: str, advice: str = "") -> Iterator[None]:
    """Turn what Docker refuses in the block into an ImageError that says "Cannot `action`"."""
    from docker.errors import DockerException

    try:
        yield
    except DockerException as error:
        reason = str(getattr(error, "explanation", None) or error).strip().rstrip(".")
        raise ImageError(f"Cannot {action}: {reason}. {advice}".strip()) from error
