"""Handles Ctrl-C, SIGTERM and SIGHUP: the first signal cancels the work, and the second exits at once."""

import asyncio
import logging
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from farhand import status
from farhand.display import terminal
from harness.locks import interruptible

_SHOW_CURSOR = b"\x1b[?25h"


class _Warnings(logging.Handler):
    """Prints the library's log as warnings, with control characters escaped: it can quote a sandbox."""

    def emit(self, record: logging.LogRecord) -> None:
        terminal.warn(self.format(record))


def run_until_interrupted(work: Coroutine[Any, Any, int | None]) -> int | None:
    """Run `work` on a new event loop and return its exit status, or 130 if a signal cancelled it."""
    logging.basicConfig(handlers=[_Warnings()], format="%(message)s")
    try:
        return asyncio.run(_listening(work))
    except asyncio.CancelledError:
        return status.INTERRUPTED


async def _listening(work: Coroutine[Any, Any, int | None]) -> int | None:
    signalled = threading.Event()

    async def until_signalled() -> int | None:
        with interruptible(signalled.is_set):
            return await work

    task = asyncio.ensure_future(until_signalled())
    loop = asyncio.get_running_loop()
    interrupted = False

    def interrupt() -> None:
        nonlocal interrupted
        if interrupted:
            _leave()
        interrupted = True
        task.cancel()

    def listen(number: int, handler: Callable[[], None]) -> None:
        loop.add_signal_handler(number, handler)
        # The loop hears of a signal by a pipe. Work that blocks the loop, waiting for a lock, must hear too.
        signal.signal(number, lambda *_: signalled.set())
        signal.siginterrupt(number, False)

    listen(signal.SIGINT, interrupt)
    listen(signal.SIGTERM, interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        # A closing terminal sends SIGHUP more than once, which must not count as a second interrupt.
        listen(signal.SIGHUP, lambda: None if interrupted else interrupt())
    return await task


def leave_at_next_interrupt() -> None:
    """Make the next Ctrl-C exit at once. For a command that read the first one as a key, not a signal."""
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, _leave)


def _leave() -> None:
    try:
        for descriptor in filter(os.isatty, (1, 2)):
            os.write(descriptor, _SHOW_CURSOR)
        os.write(2, b"\nLeft at once. A sandbox that is still up stops by itself when its lease ends.\n")
    finally:
        os._exit(status.INTERRUPTED)
