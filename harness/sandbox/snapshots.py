"""Takes and removes snapshots, which are images saved from sandboxes, without attaching to one."""

from collections.abc import Mapping

from pydantic import JsonValue

from harness.sandbox.engine import Snapshots, capabilities_of, find_engine, hides_files
from harness.sandbox.spec import SandboxSpec
from harness.sandbox.ticket import Ticket


def snapshots_for(spec: SandboxSpec) -> Snapshots | None:
    """Return the engine's snapshots. None if it takes none, or they would miss this sandbox's writes."""
    if spec.read_only or hides_files(spec.runtime) or not capabilities_of(spec.engine).snapshots:
        return None
    return find_engine(spec.engine, spec.engine_options).snapshots


async def snapshot_sandbox(
    ticket: str, name: str | None = None, *, labels: Mapping[str, str] | None = None
) -> str | None:
    """Save a running or stopped sandbox as an image, as `Sandbox.snapshot` does.

    Args:
        ticket: The sandbox's `ticket`.
        name: A name for the image.
        labels: Labels to add to the image.

    Returns:
        The image's name or id. None if the sandbox is gone, or of a kind that cannot be saved.

    Raises:
        EngineError: The engine refused, or cannot be reached.
    """
    decoded = Ticket.decode(ticket)
    snapshots = snapshots_for(decoded.spec)
    return await snapshots.take(decoded.id, name, labels or {}) if snapshots else None


async def remove_snapshot(
    name: str, engine: str = "docker", *, engine_options: Mapping[str, JsonValue] | None = None
) -> bool:
    """Remove a snapshot's image.

    Args:
        name: What `Sandbox.snapshot` returned.
        engine: The engine to ask, as in `SandboxSpec`.
        engine_options: Its settings, as in `SandboxSpec`.

    Returns:
        False if there is none, or a sandbox uses it.

    Raises:
        EngineError: The engine refused, or cannot be reached.
    """
    snapshots = find_engine(engine, engine_options).snapshots
    return await snapshots.remove(name) if snapshots else False
