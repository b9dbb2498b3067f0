"""ReadFile: the start of a file in the result, or all of it as a stream."""

from functools import partial

from sandbox_agent.jobs.job import Job
from sandbox_agent.operations.context import Site
from sandbox_agent.operations.file_work import stream_out
from sandbox_agent.shared.files import reading, worker
from sandbox_agent.wire import sandbox_pb2 as wire

MAX_INLINE_BYTES = 3 << 20


async def run(job: Job, site: Site) -> wire.Result:
    asked = job.operation.read_file
    path = site.path(asked.path)
    if job.operation.streamed_output:
        await stream_out(job, site, path, reading.read_chunks(path))
        return wire.Result(file=wire.FileContent())
    limit = min(asked.max_bytes or MAX_INLINE_BYTES, MAX_INLINE_BYTES)
    data = await worker.call(partial(reading.read_start, path, limit + 1), site.user(job.operation).assumed)
    return wire.Result(file=wire.FileContent(data=data[:limit], truncated=len(data) > limit))
