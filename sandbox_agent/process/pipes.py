"""Reads and writes the descriptors of pipes on the event loop, with no transport in between."""

import asyncio
import fcntl
import os
import sys
import termios
from collections.abc import Callable
from dataclasses import dataclass

from sandbox_agent.shared.channel import Channel

READ_BYTES = 64 << 10


@dataclass(slots=True, eq=False)
class Ends:
    """One side of the pipes of a process."""

    stdin: int | None
    stdout: int
    stderr: int | None

    @property
    def descriptors(self) -> list[int]:
        return [descriptor for descriptor in (self.stdin, self.stdout, self.stderr) if descriptor is not None]

    def close_stdin(self) -> None:
        if self.stdin is not None:
            os.close(self.stdin)
            self.stdin = None

    def close(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)


def open_pipes(*, stdin: bool, merge_output: bool) -> tuple[Ends, Ends]:
    """The agent's ends, which never block, and the process's.

    Call it as the process's user, who could not otherwise reopen them as /dev/stdout.
    """
    reading, writing = os.pipe()
    ours, theirs = Ends(None, reading, None), Ends(None, writing, None)
    try:
        if not merge_output:
            ours.stderr, theirs.stderr = os.pipe()
        if stdin:
            theirs.stdin, ours.stdin = os.pipe()
    except OSError:
        ours.close()
        theirs.close()
        raise
    for descriptor in ours.descriptors:
        os.set_blocking(descriptor, False)
    return ours, theirs


async def read_some(descriptor: int) -> bytes:
    """The next bytes; none at the end."""
    loop = asyncio.get_running_loop()
    await _ready(descriptor, loop.add_reader, loop.remove_reader)
    return os.read(descriptor, READ_BYTES)


async def write_all(descriptor: int, data: bytes | memoryview) -> None:
    loop = asyncio.get_running_loop()
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except BlockingIOError:
            await _ready(descriptor, loop.add_writer, loop.remove_writer)


def unread(descriptor: int) -> int:
    """How many bytes wait in a pipe."""
    return int.from_bytes(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)


async def _ready(
    descriptor: int, watch: Callable[[int, Callable[[], None]], None], unwatch: Callable[[int], bool]
) -> None:
    ready = asyncio.Event()
    watch(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(descriptor)


class Pump:
    """Hands what a process writes to a sink, and closes the pipe when its last writer has."""

    def __init__(self, descriptor: int, sink: Callable[[bytes], None], brake: Channel | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._descriptor = descriptor
        self._sink: Callable[[bytes], None] | None = sink
        self._brake = brake
        self._held: asyncio.Task[None] | None = None
        self._watching = False
        self._closed = False
        self._watch()

    def finish(self) -> None:
        """Hand over what has been written by now. What others write later is read and thrown away."""
        self._brake = None
        if self._sink and not self._closed and (count := unread(self._descriptor)):
            self._read(count)
        self._sink = None
        if self._held:
            self._held.cancel()
        self._watch()

    def _watch(self) -> None:
        if not self._watching and not self._closed:
            self._watching = True
            self._loop.add_reader(self._descriptor, self._read)

    def _unwatch(self) -> None:
        if self._watching:
            self._watching = False
            self._loop.remove_reader(self._descriptor)

    def _read(self, count: int = READ_BYTES) -> None:
        try:
            data = os.read(self._descriptor, count)
        except BlockingIOError:
            return
        if not data:
            self._unwatch()
            os.close(self._descriptor)
            self._closed = True
        elif self._sink:
            self._sink(data)
            if self._brake and self._brake.full:
                self._unwatch()
                self._held = self._loop.create_task(self._resume(self._brake))

    async def _resume(self, brake: Channel) -> None:
        await brake.room()
        self._watch()
