"""Images made from sandboxes, on the engines that have them."""

from collections.abc import Mapping

from pydantic import JsonValue

from harness.sandbox.engine import Snapshots, capabilities_of, find_engine, hides_files
from harness.sandbox.spec import SandboxSpec
from harness.sandbox.ticket import Ticket


def snapshots_for(spec: SandboxSpec) -> Snapshots | None:
    """None if the engine takes no snapshots, or if one would miss what such a sandbox writes."""
    if spec.read_only or hides_files(spec.runtime) or not capabilities_of(spec.engine).snapshots:
        return None
    return find_engine(spec.engine, spec.engine_options).snapshots


async def snapshot_sandbox(
    ticket: str, name: str | None = None, *, labels: Mapping[str, str] | None = None
) -> str | None:
    """As `Sandbox.snapshot`, for one that is running or stopped. None if it is gone, or cannot be saved."""
    decoded = Ticket.decode(ticket)
    snapshots = snapshots_for(decoded.spec)
    return await snapshots.take(decoded.id, name, labels or {}) if snapshots else None


async def remove_snapshot(
    name: str, engine: str = "docker", *, engine_options: Mapping[str, JsonValue] | None = None
) -> bool:
    """False if there is none, or a sandbox uses it."""
    snapshots = find_engine(engine, engine_options).snapshots
    return await snapshots.remove(name) if snapshots else False
