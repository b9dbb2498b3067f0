"""Hears signals on the main thread's event loop.

The loop's own `add_signal_handler` takes three more system calls and one more pass to hear of a command's
end. It cannot be mixed with this module, since a process has only one wake-up descriptor.
"""

import asyncio
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def on_child_exit(callback: Callable[[], None]) -> Iterator[None]:
    """It may also be called when no child has ended."""
    loop = asyncio.get_running_loop()
    reading, writing = os.pipe()

    def hear() -> None:
        os.read(reading, 4096)
        callback()

    with ExitStack() as stack:
        for descriptor in (reading, writing):
            stack.callback(os.close, descriptor)
            os.set_blocking(descriptor, False)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writing, warn_on_full_buffer=False))
        stack.enter_context(_handled(signal.SIGCHLD, lambda: None))
        loop.add_reader(reading, hear)
        stack.callback(loop.remove_reader, reading)
        yield


@contextmanager
def on_signal(number: int, callback: Callable[[], None]) -> Iterator[None]:
    """Use it within `on_child_exit`, which wakes the loop."""
    loop = asyncio.get_running_loop()
    with _handled(number, lambda: loop.call_soon_threadsafe(callback)):
        yield


@contextmanager
def _handled(number: int, handler: Callable[[], object]) -> Iterator[None]:
    earlier = signal.signal(number, lambda *_: handler())
    signal.siginterrupt(number, False)
    try:
        yield
    finally:
        signal.signal(number, earlier)
