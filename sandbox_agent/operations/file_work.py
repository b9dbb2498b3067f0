"""What the operations on files share: each works on a thread that has become the operation's user."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial

from sandbox_agent.jobs.job import Job
from sandbox_agent.operations.context import Site
from sandbox_agent.process.users import User
from sandbox_agent.shared.failure import OperationError
from sandbox_agent.shared.files import ContentError, worker
from sandbox_agent.wire import sandbox_pb2 as wire


async def stream_in(
    job: Job, site: Site, path: str, reader: Callable[[Iterator[bytes]], None]
) -> wire.Result:
    async with worker.Consumer(reader, partial(_working, site.user(job.operation), path)) as consumer:
        if fed := job.fed:
            # A reader that has failed, or has seen an archive's end, does not wait for a silent host.
            consumer.finished.add_done_callback(lambda _: fed.end())
        async for chunk in job.input():
            await consumer.send(chunk)
        await consumer.finish()
    return wire.Result(done=wire.Done())


async def stream_out(job: Job, site: Site, path: str, source: Generator[bytes, None, None]) -> wire.Result:
    if not job.operation.streamed_output:
        raise OperationError(wire.FAILURE_KIND_INVALID, "This operation needs streamed_output.")
    async with worker.producing(source, partial(_working, site.user(job.operation), path)) as chunks:
        async for chunk in chunks:
            await job.write(chunk)
    return wire.Result(done=wire.Done())


@contextmanager
def _working(user: User, path: str) -> Iterator[None]:
    try:
        with user.assumed():
            yield
    except ContentError as error:
        raise OperationError(wire.FAILURE_KIND_BAD_CONTENT, f"{error}.") from None
    except OSError as error:
        # The host knows the operation's path, but not which file under it was at fault.
        if error.filename is None or (culprit := os.fsdecode(error.filename)).rstrip("/") == path.rstrip("/"):
            raise
        raise OSError(error.errno, f"{error.strerror} (at {culprit})") from None
