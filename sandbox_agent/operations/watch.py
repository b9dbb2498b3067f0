"""Streams the changes under a path, from a thread that acts as the operation's user.

While the host is behind, the thread stops reading, and the kernel's own bounded queue fills. What does not
fit there is reported as an overflow.
"""

import os
import select
from collections.abc import Generator
from contextlib import closing
from functools import partial

from sandbox_agent.jobs.job import LocalJob
from sandbox_agent.operations.context import OperationContext
from sandbox_agent.operations.files import as_user
from sandbox_agent.operations.inotify import TreeWatcher
from sandbox_agent.operations.quota import Quota
from sandbox_agent.shared.failure import OperationFailedError
from sandbox_agent.shared.files import worker
from sandbox_agent.shared.frames import FRAME_ITEMS, frame
from sandbox_agent.wire import sandbox_pb2 as wire

_watches = Quota(64, "watches")


async def watch_path(job: LocalJob, context: OperationContext) -> wire.Result:
    """Stream a folder's or a file's changes, until cancelled or until the folder is gone."""
    request = job.operation.watch_path
    path = context.path(os.fsdecode(request.path))
    if not job.operation.streamed_output:
        raise OperationFailedError(wire.FAILURE_KIND_INVALID, "This operation needs streamed_output.")
    within = partial(as_user, context.user(job.operation), path)
    with _watches:
        stopped, stop = os.pipe()
        with open(stopped, "rb", 0), open(stop, "wb", 0) as stopper:
            async with worker.producing(_frames(path, request.recursive, stopped), within) as chunks:
                with closing(stopper):
                    await anext(chunks)
                    job.opened()
                    async for chunk in chunks:
                        await job.write(chunk)
    return wire.Result(done=wire.Done())


def _frames(path: str, recursive: bool, stopped: int) -> Generator[bytes, None, None]:
    """Yield b"" once the watch is in place, and then frames, until the pipe `stopped` is closed."""
    with closing(TreeWatcher(recursive)) as watcher:
        watcher.begin(os.fsencode(path))
        yield b""
        poll = select.poll()
        for descriptor in (watcher.descriptor, stopped):
            poll.register(descriptor, select.POLLIN)
        while not watcher.has_ended and stopped not in dict(poll.poll()):
            batch = wire.PathChanges()
            for change in watcher.read():
                batch.changes.append(change)
                if len(batch.changes) == FRAME_ITEMS:
                    yield frame(batch)
                    batch.Clear()
            if batch.changes:
                yield frame(batch)
