"""Redirects stdout and stderr while the prompt runs, so that output scrolls above it."""

import io
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout

from prompt_toolkit import Application

# A terminal that knows these shows all that lies between them as one frame.
_BEGIN_FRAME, _END_FRAME = "\x1b[?2026h", "\x1b[?2026l"


class _PendingOutput(io.TextIOBase):
    """Holds text until the next redraw. Any thread may write."""

    def __init__(self, app: Application[None]) -> None:
        self._app = app
        self._pieces: deque[str] = deque()
        self._encoding = sys.stdout.encoding

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._encoding

    def write(self, text: str) -> int:
        self._pieces.append(text)
        self._app.invalidate()
        return len(text)

    def take(self) -> str:
        return "".join(self._pieces.popleft() for _ in range(len(self._pieces)))


@contextmanager
def printing_above(app: Application[None]) -> Iterator[None]:
    """Within the block, write all output as part of the prompt's next redraw.

    `patch_stdout` would leave raw mode for each write, where keys echo and Ctrl-C is a signal.
    """
    held = _PendingOutput(app)

    def before(_: object) -> None:
        app.output.write_raw(_BEGIN_FRAME)
        if text := held.take():
            app.renderer.erase()
            app.output.write_raw(text if text.endswith("\n") else text + "\n")

    def after(_: object) -> None:
        app.output.write_raw(_END_FRAME)
        app.output.flush()

    app.before_render += before
    app.after_render += after
    try:
        with redirect_stdout(held), redirect_stderr(held):
            yield
    finally:
        print(held.take(), end="", flush=True)
