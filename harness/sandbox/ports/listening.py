"""Asks which TCP ports a sandbox's commands listen on."""

from collections.abc import AsyncGenerator

from harness.sandbox.transfer.operations import OperationRunner, perform
from harness.sandbox.transport.live_call import ORPHAN_SECONDS
from sandbox_agent.wire import sandbox_pb2 as wire


async def ports(box: OperationRunner) -> list[int]:
    """Return the TCP ports that listen in the sandbox and that `forward` can reach, in rising order."""
    return await _ask(box, None)


async def watch_ports(box: OperationRunner) -> AsyncGenerator[int, None]:
    """Yield each port that listens now, and then each that begins to, within about half a second.

    A port that closes and later listens again is yielded again. This never ends by itself.
    """
    known: list[int] = []
    while True:
        found = await _ask(box, wire.Ports(numbers=known))
        for port in sorted(set(found).difference(known)):
            yield port
        known = found


async def _ask(box: OperationRunner, known: wire.Ports | None) -> list[int]:
    operation = wire.Operation(list_ports=wire.ListPorts(known=known), orphan_seconds=ORPHAN_SECONDS)
    result = await perform(box, operation, "/proc/net/tcp", None, kind="ports")
    return sorted({port for port in result.ports.numbers if 0 < port < 65536})
