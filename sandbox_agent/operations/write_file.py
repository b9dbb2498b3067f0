"""WriteFile: the input becomes a file's content, once all of it has arrived."""

from sandbox_agent.jobs.job import Job
from sandbox_agent.operations.context import Site
from sandbox_agent.operations.file_work import stream_in
from sandbox_agent.shared.failure import OperationError
from sandbox_agent.shared.files.writing import write_file
from sandbox_agent.wire import sandbox_pb2 as wire


async def run(job: Job, site: Site) -> wire.Result:
    asked = job.operation.write_file
    path = site.path(asked.path)
    if asked.mode > 0o7777:
        raise OperationError(wire.FAILURE_KIND_INVALID, f"A mode is at most 0o7777, not {asked.mode:#o}.")
    mode = asked.mode if asked.HasField("mode") else None
    return await stream_in(job, site, path, lambda chunks: write_file(path, chunks, mode))
