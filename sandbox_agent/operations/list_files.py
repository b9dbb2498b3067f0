"""ListFiles: streams a record of each file and link under a folder."""

from sandbox_agent.jobs.job import Job
from sandbox_agent.operations.context import Site
from sandbox_agent.operations.file_work import stream_out
from sandbox_agent.shared.files.listing import Lister
from sandbox_agent.wire import sandbox_pb2 as wire

_lister = Lister()


async def run(job: Job, site: Site) -> wire.Result:
    asked = job.operation.list_files
    path = site.path(asked.path)
    skip_paths, skip_names = set(asked.skip_paths), set(asked.skip_names)
    records = _lister.list_files(path, skip_paths, skip_names, asked.mark_unreadable, asked.mark_folders)
    return await stream_out(job, site, path, records)
