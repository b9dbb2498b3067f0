"""Starts named processes and terminals, and finds those that exist."""

from contextlib import suppress

from harness.errors import UsageError
from harness.sandbox.commands import Command, CommandOptions, command_operation, input_bytes
from harness.sandbox.errors import NameTakenError, NoSuchResourceError
from harness.sandbox.resources.client import ResourceClient, list_resources, random_id
from harness.sandbox.resources.connection import ProcessConnection
from harness.sandbox.resources.process import NamedProcess
from harness.sandbox.resources.stream import OPENING_HOLD_SECONDS
from harness.sandbox.resources.terminal import Terminal, terminal_size
from harness.sandbox.transport.calls import OperationClient
from sandbox_agent.shared.resources import MAX_INPUT_BYTES
from sandbox_agent.wire import sandbox_pb2 as wire

_HANDLES = {wire.RESOURCE_KIND_PROCESS: NamedProcess, wire.RESOURCE_KIND_TERMINAL: Terminal}


async def start_process(
    caller: OperationClient,
    name: str,
    command: Command,
    stdin: bytes | str | None,
    open_stdin: bool,
    options: CommandOptions,
) -> NamedProcess:
    """Start a named process, as `Sandbox.start` describes."""
    if len(data := input_bytes(stdin or b"")) > MAX_INPUT_BYTES:
        raise UsageError(
            f"A named process starts with at most {MAX_INPUT_BYTES >> 10} KiB of stdin. "
            "For more, pass open_stdin=True and call write()."
        )
    operation = _opening(command, options)
    operation.input = data
    operation.open_process.open_stdin = open_stdin
    return NamedProcess(*await _open(ResourceClient(caller, name), operation))


async def open_terminal(
    caller: OperationClient,
    name: str | None,
    command: Command | None,
    size: tuple[int, int],
    options: CommandOptions,
) -> Terminal:
    """Open a terminal, or attach to a named one, as `Sandbox.terminal` describes."""
    operation = _opening(command, options)
    operation.open_process.terminal.CopyFrom(terminal_size(*size))
    if name is None:
        return Terminal(*await _open(ResourceClient.unnamed(caller, "terminal"), operation))
    client = ResourceClient(caller, name)
    if command is not None:
        return Terminal(*await _open(client, operation))
    with suppress(NoSuchResourceError):
        if isinstance(found := await find_process(caller, name), Terminal) and not found.done:
            return found
    try:
        return Terminal(*await _open(client, operation))
    except NameTakenError:  # Another client may have opened it meanwhile.
        if isinstance(found := await find_process(caller, name), Terminal):
            return found
        raise


async def find_process(caller: OperationClient, name: str) -> NamedProcess:
    """Return a handle on a named process or terminal. Raises NoSuchResourceError if there is none."""
    for resource in await list_resources(caller, name):
        if kind := _HANDLES.get(resource.kind):
            return kind(
                ProcessConnection(ResourceClient(caller, name, resource.ref.id), resource), random_id()
            )
    raise NoSuchResourceError(f"The sandbox has no process or terminal named {name!r}.")


def _opening(command: Command | None, options: CommandOptions) -> wire.Operation:
    options = options.copy()
    options.setdefault("timeout", None)
    built = command_operation("" if command is None else command, **options)
    if command is None:
        built.command.ClearField("script")
    return wire.Operation(user=built.user, open_process=wire.OpenProcess(command=built.command))


async def _open(client: ResourceClient, operation: wire.Operation) -> tuple[ProcessConnection, int]:
    asked = operation.open_process
    asked.ref.CopyFrom(client.ref)
    asked.hold.reader, asked.hold.seconds = random_id(), OPENING_HOLD_SECONDS
    return ProcessConnection(client, (await client.open(operation)).resource), asked.hold.reader
