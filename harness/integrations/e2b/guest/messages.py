"""The requests of the process and filesystem services, in protobuf's JSON form.

As in protobuf, a field that is left out has its zero value, and an unknown one is ignored.
"""

from typing import Literal

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class GuestMessage(BaseModel):
    """A request. This class itself is the one that has no fields."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        val_json_bytes="base64",
        frozen=True,
        defer_build=True,
    )


class ProcessConfig(GuestMessage):
    """What to run."""

    cmd: str = ""
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class PtySize(GuestMessage):
    """A terminal's size."""

    cols: int = 0
    rows: int = 0


class Pty(GuestMessage):
    """A terminal's settings."""

    size: PtySize = PtySize(cols=80, rows=24)


class Selector(GuestMessage):
    """Names a process by its pid, or by the tag that it was started with."""

    pid: int | None = None
    tag: str | None = None


class ProcessInput(GuestMessage):
    """Bytes for a process's stdin, or for its terminal."""

    stdin: bytes = b""
    pty: bytes = b""


class StartRequest(GuestMessage):
    """Starts a process. Older SDKs leave `stdin` out, and expect it to be open."""

    process: ProcessConfig
    pty: Pty | None = None
    tag: str | None = None
    stdin: bool = True


class ProcessRequest(GuestMessage):
    """Acts on a process."""

    process: Selector


class UpdateRequest(ProcessRequest):
    """Resizes a terminal."""

    pty: Pty | None = None


class SignalRequest(ProcessRequest):
    """Signals a process."""

    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL", 15, 9]


class InputRequest(ProcessRequest):
    """Writes to a process."""

    input: ProcessInput = ProcessInput()


class InputData(GuestMessage):
    """A piece of a stream of input."""

    input: ProcessInput = ProcessInput()


class InputEvent(GuestMessage):
    """One message of a stream of input. The first names the process."""

    start: ProcessRequest | None = None
    data: InputData | None = None


class PathRequest(GuestMessage):
    """Acts on a path."""

    path: str = ""


class ListRequest(PathRequest):
    """Lists a directory. A depth of 0 means 1."""

    depth: int = 0


class MoveRequest(GuestMessage):
    """Renames a file or a directory."""

    source: str
    destination: str


class WatchRequest(PathRequest):
    """Watches a directory."""

    recursive: bool = False
    include_entry: bool = False


class WatcherRequest(GuestMessage):
    """Acts on a watch that is polled."""

    watcher_id: str = ""
