"""Asks a sandbox what it uses."""

from dataclasses import dataclass

from harness.sandbox.transfer.operations import OperationRunner, perform
from sandbox_agent.wire import sandbox_pb2 as wire


@dataclass(frozen=True, slots=True)
class ResourceUsage:
    """What a sandbox uses, its agent included. Sizes are in bytes. A limit is None if none shows inside."""

    cpu_seconds: float
    """Processor time since it started. For a rate, take the difference between two readings."""
    cpus: float
    """How many processors it may use."""
    memory: int
    """Without the page cache, which the kernel takes back by itself."""
    memory_limit: int | None
    processes: int
    """Processes and threads together, as the limit counts them."""
    process_limit: int | None
    disk_used: int
    """Of the file system that holds the workdir, which other sandboxes may share."""
    disk_free: int


async def usage(box: OperationRunner) -> ResourceUsage:
    """Return the sandbox's use of processors, memory, processes and disk, with its limits."""
    found = (
        await perform(box, wire.Operation(read_usage=wire.ReadUsage()), "/proc", None, kind="usage")
    ).usage
    return ResourceUsage(
        cpu_seconds=found.cpu_seconds,
        cpus=found.cpus,
        memory=found.memory_bytes,
        memory_limit=found.memory_limit or None,
        processes=found.processes,
        process_limit=found.process_limit or None,
        disk_used=found.disk_used,
        disk_free=found.disk_free,
    )
