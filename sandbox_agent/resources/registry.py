"""Holds one boot's resources by name, and runs the operations that apply to every kind: close and list."""

import asyncio
from contextlib import suppress
from typing import Protocol, TypeVar

from sandbox_agent.jobs.job import LocalJob
from sandbox_agent.operations.command.runner import CommandRunner
from sandbox_agent.operations.context import OperationContext
from sandbox_agent.shared.budget import ByteBudget
from sandbox_agent.shared.failure import OperationFailedError
from sandbox_agent.shared.resources import MAX_NAME_CHARACTERS, MAX_RESOURCES, is_valid_name
from sandbox_agent.wire import sandbox_pb2 as wire


class NamedResource(Protocol):
    """What the registry needs of each kind of resource."""

    ref: wire.ResourceRef

    @property
    def ended(self) -> bool:
        """Whether nothing of it runs any more, so that its name and its room may be taken."""

    def describe(self) -> wire.Resource:
        """Return its entry in a listing."""

    async def supervise(self) -> None:
        """Run until it ends. To close it is to cancel this, once: it must then kill what it started."""

    def discard(self) -> None:
        """Release its memory, since it has been forgotten."""


R = TypeVar("R", bound=NamedResource)


class ResourceRegistry:
    """The resources of one boot. It owns the task that supervises each.

    Attributes:
        context: What all operations share.
        commands: Gives a resource's processes the user, directory and variables of a command.
        output_budget: The memory for output, beyond the least that each stream keeps.
    """

    def __init__(self, context: OperationContext, commands: CommandRunner) -> None:
        self.context = context
        self.commands = commands
        self.output_budget = ByteBudget(context.cgroup.memory_limit // 16)
        self._resources: dict[str, NamedResource] = {}
        self._owners: dict[str, str] = {}
        self._tasks: dict[NamedResource, asyncio.Task[None]] = {}

    def admit(self, ref: wire.ResourceRef) -> None:
        """Make room for a new resource. Do not await between this and `add`.

        Raises:
            OperationFailedError: The name is invalid or taken, or too many resources are running.
        """
        if not is_valid_name(ref.name):
            problem = f"A name has 1 to {MAX_NAME_CHARACTERS} printable characters."
            raise OperationFailedError(wire.FAILURE_KIND_INVALID, problem)
        if namesake := self._resources.get(ref.name):
            if not namesake.ended:
                raise OperationFailedError(wire.FAILURE_KIND_NAME_TAKEN, f"{ref.name!r} is still running.")
            self._forget(namesake)
        elif len(self._resources) >= MAX_RESOURCES:
            if not (oldest := next((each for each in self._resources.values() if each.ended), None)):
                problem = f"{MAX_RESOURCES} terminals, shells and named processes are running. Close one."
                raise OperationFailedError(wire.FAILURE_KIND_LIMIT, problem)
            self._forget(oldest)
        self._owners[ref.name] = ref.owner

    def add(self, resource: NamedResource) -> None:
        """Register a resource that was admitted, and start to supervise it."""
        self._resources[resource.ref.name] = resource
        self._tasks[resource] = asyncio.create_task(resource.supervise())
        self._tasks[resource].add_done_callback(lambda _: self._tasks.pop(resource))

    def find(self, ref: wire.ResourceRef, kind: type[R]) -> R:
        """Return a resource of this class. Raises OperationFailedError if there is none."""
        if not isinstance(resource := self._find(ref), kind):
            raise OperationFailedError(wire.FAILURE_KIND_NO_RESOURCE, f"{ref.name!r} is of another kind.")
        return resource

    def describe(self, name: str = "") -> list[wire.Resource]:
        """Describe all resources, oldest first, or only the one of this name."""
        return [each.describe() for each in self._resources.values() if name in ("", each.ref.name)]

    async def close(self, ref: wire.ResourceRef) -> wire.Resource:
        """Forget a resource, wait until it has ended, and describe it. A cancellation does not save it."""
        self._forget(resource := self._find(ref))
        if task := self._tasks.get(resource):
            await asyncio.wait([task])
        return resource.describe()

    def close_owned(self, host_id: str) -> None:
        """Begin to close the resources that a host owns."""
        for name, resource in list(self._resources.items()):
            if self._owners[name] == host_id:
                self._forget(resource)

    async def aclose(self) -> None:
        """Close all resources."""
        for resource in list(self._resources.values()):
            self._forget(resource)
        if self._tasks:
            await asyncio.wait(self._tasks.values())

    def _find(self, ref: wire.ResourceRef) -> NamedResource:
        resource = self._resources.get(ref.name)
        if resource is None or ref.id not in (0, resource.ref.id):
            problem = f"No terminal, shell or process is named {ref.name!r}, or it has been closed."
            raise OperationFailedError(wire.FAILURE_KIND_NO_RESOURCE, problem)
        return resource

    def _forget(self, resource: NamedResource) -> None:
        del self._resources[resource.ref.name], self._owners[resource.ref.name]
        resource.discard()
        with suppress(KeyError):
            # After its first step, since a task that is cancelled before that never runs to clean up.
            asyncio.get_running_loop().call_soon(self._tasks[resource].cancel)


async def close_resource(job: LocalJob, registry: ResourceRegistry) -> wire.Result:
    """Run a CloseResource operation."""
    return wire.Result(resource=await registry.close(job.operation.close_resource.ref))


async def list_resources(job: LocalJob, registry: ResourceRegistry) -> wire.Result:
    """Run a ListResources operation."""
    found = registry.describe(job.operation.list_resources.name)
    return wire.Result(resources=wire.ResourceList(resources=found))
