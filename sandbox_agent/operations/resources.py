"""Loads the registry of named resources, and the runners that act on it, when one is first used."""

from collections.abc import Coroutine
from functools import cache, partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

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
    "open_shell": "shell.operations",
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
        return {kind: partial(self._run, kind, module) for kind, module in _RESOURCE_MODULES.items()}

    def run_command(self, job: LocalJob) -> Coroutine[Any, Any, wire.Result]:
        """Run a command: in the lasting shell that it names, or else in a process of its own."""
        if job.operation.command.HasField("shell"):
            return self._run("run_in_shell", "shell.operations", job)
        return self._commands.run(job)

    def close_owned(self, host_id: str) -> None:
        """Begin to close the resources of a host that has gone."""
        if self._registry and host_id:
            self._registry.close_owned(host_id)

    async def aclose(self) -> None:
        """Close all resources."""
        if self._registry:
            await self._registry.aclose()

    async def _run(self, kind: str, module: str, job: LocalJob) -> wire.Result:
        if self._registry is None:
            from sandbox_agent.resources.registry import ResourceRegistry

            self._registry = ResourceRegistry(self._context, self._commands)
        result: wire.Result = await _load_runner(kind, module)(job, self._registry)
        return result


@cache
def _load_runner(kind: str, module: str) -> Any:
    return getattr(import_module(f"sandbox_agent.resources.{module}"), kind)
