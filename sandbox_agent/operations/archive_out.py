"""ArchiveOut: streams a file, a folder or some of its entries as tar."""

from sandbox_agent.jobs.job import Job
from sandbox_agent.operations.context import Site
from sandbox_agent.operations.file_work import stream_out
from sandbox_agent.shared.files.packing import pack, pack_members
from sandbox_agent.wire import sandbox_pb2 as wire


async def run(job: Job, site: Site) -> wire.Result:
    asked = job.operation.archive_out
    path = site.path(asked.path)
    return await stream_out(
        job, site, path, pack_members(path, asked.members) if asked.members else pack(path)
    )
