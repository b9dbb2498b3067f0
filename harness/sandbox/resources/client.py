"""`ResourceClient`: runs the operations on one named resource, and turns their failures into errors."""

import secrets
from contextlib import suppress
from typing import Self

from harness.errors import UsageError
from harness.sandbox.errors import NoSuchResourceError, OperationInterruptedError, SandboxLostError
from harness.sandbox.transport.calls import OperationClient
from sandbox_agent.shared.resources import MAX_NAME_CHARACTERS, is_valid_name
from sandbox_agent.wire import sandbox_pb2 as wire


def random_id() -> int:
    """An id for a resource or a reader. It is never zero."""
    return secrets.randbits(63) + 1


def resource_name(name: str) -> str:
    """Return the name. Raises UsageError if no resource can have it."""
    if not (isinstance(name, str) and is_valid_name(name)):
        raise UsageError(f"A name has 1 to {MAX_NAME_CHARACTERS} printable characters; got {name!r}.")
    return name


async def perform(caller: OperationClient, operation: wire.Operation) -> wire.Result:
    """Run an operation to its end, and raise the error for any failure."""
    call = caller.submit(operation)
    result = await call.finish()
    if result.HasField("failure"):
        raise caller.error(call)
    return result


async def list_resources(caller: OperationClient, name: str | None = None) -> list[wire.Resource]:
    """Describe all of a sandbox's resources, oldest first, or only the one of this name."""
    asked = wire.ListResources(name="" if name is None else resource_name(name))
    return list((await perform(caller, wire.Operation(list_resources=asked))).resources.resources)


class ResourceClient:
    """Acts on one resource, and on no later one that has its name.

    Args:
        caller: Submits the operations.
        name: The resource's name.
        id: Its id, if it exists. By default a new one, for `open`.

    Attributes:
        ref: What each operation on the resource must carry.
    """

    def __init__(self, caller: OperationClient, name: str, id: int | None = None) -> None:
        self._caller = caller
        self.ref = wire.ResourceRef(name=resource_name(name), id=random_id() if id is None else id)

    @classmethod
    def unnamed(cls, caller: OperationClient, kind: str) -> Self:
        """A client for a new resource whose caller gave no name. It ends with the handle, or its host."""
        client = cls(caller, f"{kind}-{secrets.token_hex(6)}")
        client.ref.owner = caller.manager.host_id
        caller.opened.add(client)
        return client

    async def open(self, operation: wire.Operation) -> wire.Result:
        """Run the operation that opens the resource. If that fails or is cancelled, nothing is left open."""
        try:
            return await self.perform(operation)
        except BaseException:
            self._abandon()
            raise

    async def perform(self, operation: wire.Operation) -> wire.Result:
        """Run an operation to its end.

        Raises:
            NoSuchResourceError: The resource has been closed, or the sandbox has restarted.
            NameTakenError: Another of this name is running.
        """
        try:
            return await perform(self._caller, operation)
        except OperationInterruptedError as error:
            if operation.HasField("use_process") and operation.boot_id != self._caller.manager.boot_id:
                raise NoSuchResourceError(f"{self.ref.name!r} ended when the sandbox restarted.") from error
            raise

    def send(self, operation: wire.Operation) -> None:
        """Submit an operation that does its work at once, and do not wait."""
        self._caller.send(operation)

    async def aclose(self) -> None:
        """Kill the resource if it is running, and have the agent forget it."""
        await self.close()

    async def close(self) -> wire.Resource | None:
        """Do as `aclose`, and return its last state. None if it was gone, or the sandbox's handle closed."""
        if self._caller.closed:
            self._abandon()
            return None
        self._caller.opened.discard(self)
        with suppress(NoSuchResourceError, OperationInterruptedError, SandboxLostError):
            return (await self.perform(self._closing())).resource
        return None

    def _abandon(self) -> None:
        """Order it closed without waiting, since the sandbox may not answer."""
        self._caller.opened.discard(self)
        self.send(self._closing())

    def _closing(self) -> wire.Operation:
        return wire.Operation(close_resource=wire.CloseResource(ref=self.ref))
