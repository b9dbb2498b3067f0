"""The operations on files and archives. Each does its blocking work on a thread that acts as its user."""

import os
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from functools import partial

from sandbox_agent.jobs.job import Job
from sandbox_agent.operations.context import Site
from sandbox_agent.process.users import User
from sandbox_agent.shared.failure import OperationError
from sandbox_agent.shared.files import ContentError, packing, reading, worker, writing
from sandbox_agent.shared.files.entries import read_entries
from sandbox_agent.shared.files.listing import Lister
from sandbox_agent.shared.files.unpacking import Manner, remove, unpack
from sandbox_agent.wire import sandbox_pb2 as wire

MAX_INLINE_BYTES = 3 << 20
"""The most of a file that fits in a result."""

_lister = Lister()


async def read_file(job: Job, site: Site) -> wire.Result:
    """Return the start of a file in the result, or stream all of it."""
    asked = job.operation.read_file
    path = site.path(asked.path)
    if job.operation.streamed_output:
        await _stream_out(job, site, path, reading.read_chunks(path))
        return wire.Result(file=wire.FileContent())
    limit = min(asked.max_bytes or MAX_INLINE_BYTES, MAX_INLINE_BYTES)
    data = await worker.call(partial(reading.read_start, path, limit + 1), site.user(job.operation).assumed)
    return wire.Result(file=wire.FileContent(data=data[:limit], truncated=len(data) > limit))


async def write_file(job: Job, site: Site) -> wire.Result:
    """Make the input a file's content, once all of it has arrived."""
    asked = job.operation.write_file
    path = site.path(asked.path)
    if asked.mode > 0o7777:
        raise OperationError(wire.FAILURE_KIND_INVALID, f"A mode is at most 0o7777, not {asked.mode:#o}.")
    mode = asked.mode if asked.HasField("mode") else None
    return await _stream_in(job, site, path, lambda chunks: writing.write_file(path, chunks, mode))


async def archive_in(job: Job, site: Site) -> wire.Result:
    """Remove the named entries of a folder, and then unpack the input, a tar stream, over it."""
    asked = job.operation.archive_in
    path = site.path(asked.path)

    def extract(chunks: Iterator[bytes]) -> None:
        writing.make_folders(path)
        remove(asked.remove, path)
        manner = Manner.REPLACE if asked.replace else Manner.COPY
        unpack(read_entries(chunks), path, manner)

    return await _stream_in(job, site, path, extract)


async def archive_out(job: Job, site: Site) -> wire.Result:
    """Stream a file, a folder or some of its entries as tar."""
    asked = job.operation.archive_out
    path = site.path(asked.path)
    archive = packing.pack_members(path, asked.members) if asked.members else packing.pack(path)
    return await _stream_out(job, site, path, archive)


async def list_files(job: Job, site: Site) -> wire.Result:
    """Stream a record of each file and link under a folder."""
    asked = job.operation.list_files
    path = site.path(asked.path)
    skip_paths, skip_names = set(asked.skip_paths), set(asked.skip_names)
    records = _lister.list_files(path, skip_paths, skip_names, asked.mark_unreadable, asked.mark_folders)
    return await _stream_out(job, site, path, records)


async def _stream_in(
    job: Job, site: Site, path: str, reader: Callable[[Iterator[bytes]], None]
) -> wire.Result:
    async with worker.Consumer(reader, partial(_as_user, site.user(job.operation), path)) as consumer:
        if fed := job.fed:
            # A reader that has failed, or has seen an archive's end, does not wait for a silent host.
            consumer.finished.add_done_callback(lambda _: fed.end())
        async for chunk in job.input():
            await consumer.send(chunk)
        await consumer.finish()
    return wire.Result(done=wire.Done())


async def _stream_out(job: Job, site: Site, path: str, source: Generator[bytes, None, None]) -> wire.Result:
    if not job.operation.streamed_output:
        raise OperationError(wire.FAILURE_KIND_INVALID, "This operation needs streamed_output.")
    async with worker.producing(source, partial(_as_user, site.user(job.operation), path)) as chunks:
        async for chunk in chunks:
            await job.write(chunk)
    return wire.Result(done=wire.Done())


@contextmanager
def _as_user(user: User, path: str) -> Iterator[None]:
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
