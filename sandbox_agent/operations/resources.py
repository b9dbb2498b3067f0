"""Loads the registry of named resources, and the runners that act on it, when one is first used."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from sandbox_agent.jobs.job import LocalJob, Runner
from sandbox_agent.operations.command.runner import CommandRunner
from sandbox_agent.operations.context import OperationContext
from sandbox_agent.wire import sandbox_pb2 as wire

if TYPE_CHECKING:
    from sandbox_agent.resources.registry import ResourceRegistry

_RESOURCE_MODULES = {
    "open_process": "operations",
    "use_process": "operations",
    "close_resource": "registry",
    "list_resources": "registry",
    "drive_terminal": "drive",
    "use_main": "main",
}
"""Where each kind's runner is, in `sandbox_agent.resources`."""


class ResourceRunners:
    """The runners of the operations on one boot's resources."""

    def __init__(self, context: OperationContext, commands: CommandRunner) -> None:
        self._context = context
        self._commands = commands
        self._registry: ResourceRegistry | None = None

    def by_kind(self) -> dict[str, Runner]:
        """Return the runner for each kind of operation, by the name of its field in `Operation`."""
        return {kind: partial(self._run, kind) for kind in _RESOURCE_MODULES}

    async def aclose(self) -> None:
        """Close all resources."""
        if self._registry:
            await self._registry.aclose()

    async def _run(self, kind: str, job: LocalJob) -> wire.Result:
        if self._registry is None:
            from sandbox_agent.resources.registry import ResourceRegistry

            self._registry = ResourceRegistry(self._context, self._commands)
        runner = getattr(import_module(f"sandbox_agent.resources.{_RESOURCE_MODULES[kind]}"), kind)
        result: wire.Result = await runner(job, self._registry)
        return result
