"""One module for each kind of operation. Each but `command` has `run(job, site)`, imported on first use."""

from functools import partial
from importlib import import_module

from sandbox_agent.jobs.job import Job, Runner
from sandbox_agent.operations.context import Site
from sandbox_agent.wire import sandbox_pb2 as wire

_MODULES = {
    "view_image": "view_image",
    **dict.fromkeys(("read_file", "write_file", "archive_in", "archive_out", "list_files"), "files"),
}
"""Where each kind's runner is. An idle sandbox is smaller without these, so they load on first use."""


def runners(site: Site, command: Runner) -> dict[str, Runner]:
    lazy: dict[str, Runner] = {kind: partial(_run, kind, site) for kind in _MODULES}
    return {"ping": _ping, "command": command, **lazy}


async def _ping(_job: Job) -> wire.Result:
    return wire.Result(done=wire.Done())


async def _run(kind: str, site: Site, job: Job) -> wire.Result:
    result: wire.Result = await getattr(import_module(f"{__name__}.{_MODULES[kind]}"), kind)(job, site)
    return result
