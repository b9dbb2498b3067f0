"""ArchiveIn: lays a tar stream over a folder."""

from collections.abc import Iterator

from sandbox_agent.jobs.job import Job
from sandbox_agent.operations.context import Site
from sandbox_agent.operations.file_work import stream_in
from sandbox_agent.shared.files.entries import read_entries
from sandbox_agent.shared.files.unpacking import Manner, remove, unpack
from sandbox_agent.shared.files.writing import make_folders
from sandbox_agent.wire import sandbox_pb2 as wire


async def run(job: Job, site: Site) -> wire.Result:
    asked = job.operation.archive_in
    path = site.path(asked.path)

    def lay_over(chunks: Iterator[bytes]) -> None:
        make_folders(path)
        remove(asked.remove, path)
        manner = Manner.REPLACE if asked.replace else Manner.COPY
        unpack(read_entries(chunks), path, manner)

    return await stream_in(job, site, path, lay_over)
