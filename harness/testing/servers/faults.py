"""Script steps that make a test server fail: an error status, or a stream that breaks or stalls."""

from dataclasses import dataclass

from harness.testing.model import Reply


@dataclass(eq=False)
class HttpFault(Exception):  # noqa: N818
    """Answer with an error status."""

    status: int
    message: str = "The script asked for this error."
    retry_after: float | None = None
    code: str | None = None


@dataclass(eq=False)
class StreamFault(Exception):  # noqa: N818
    """Stream this reply, and send an "overloaded" error in place of its end."""

    reply: Reply


@dataclass(eq=False)
class CutStream(Exception):  # noqa: N818
    """Stream this reply, and stop before its end: tidily, or by dropping the connection."""

    reply: Reply
    drop: bool = False


@dataclass(eq=False)
class StalledStream(Exception):  # noqa: N818
    """Stream this reply, and send only keep-alive comments in place of its end, until the client hangs up."""

    reply: Reply
