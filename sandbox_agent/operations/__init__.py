"""One module for each kind of operation. Each but `command` has `run(job, site)`, imported on first use."""

from functools import partial
from importlib import import_module

from sandbox_agent.jobs.job import Job, Runner
from sandbox_agent.operations.context import Site
from sandbox_agent.wire import sandbox_pb2 as wire

_KINDS = ("view_image", "read_file", "write_file", "archive_in", "archive_out", "list_files")


def runners(site: Site, command: Runner) -> dict[str, Runner]:
    lazy: dict[str, Runner] = {kind: partial(_run, kind, site) for kind in _KINDS}
    return {"ping": _ping, "command": command, **lazy}


async def _ping(_job: Job) -> wire.Result:
    return wire.Result(done=wire.Done())


async def _run(module: str, site: Site, job: Job) -> wire.Result:
    result: wire.Result = await import_module(f"{__name__}.{module}").run(job, site)
    return result
