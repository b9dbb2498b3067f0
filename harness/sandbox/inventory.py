"""Lists, removes, prunes and snapshots an engine's sandboxes, without attaching to them."""

import asyncio
from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta

from pydantic import JsonValue

from harness.concurrency import in_thread
from harness.sandbox.engine import SandboxInfo, Snapshots, capabilities_of, find_engine, hides_files
from harness.sandbox.spec import SandboxSpec
from harness.sandbox.ticket import Ticket, check_id
from harness.sandbox.transport.routes import sweep_tunnels

START_TIMEOUT = timedelta(minutes=5)
"""A sandbox that has not started after this long has lost the host that was starting it."""


async def list_sandboxes(
    engine: str = "docker",
    *,
    labels: Mapping[str, str] | None = None,
    engine_options: Mapping[str, JsonValue] | None = None,
) -> list[SandboxInfo]:
    """List an engine's sandboxes, oldest first.

    Args:
        engine: The engine to ask, as in `SandboxSpec`.
        labels: List only those that have all of these labels.
        engine_options: Its settings, as in `SandboxSpec`.

    Raises:
        EngineError: The engine refused, or cannot be reached.
    """
    found = await find_engine(engine, engine_options).list()
    wanted = (labels or {}).items()
    return sorted((info for info in found if wanted <= info.labels.items()), key=lambda info: info.created)


async def remove_sandbox(
    sandbox_id: str, engine: str = "docker", *, engine_options: Mapping[str, JsonValue] | None = None
) -> bool:
    """Remove a sandbox, running or not.

    Args:
        sandbox_id: Its `id`.
        engine: The engine to ask, as in `SandboxSpec`.
        engine_options: Its settings, as in `SandboxSpec`.

    Returns:
        False if there was none.

    Raises:
        EngineError: The engine refused, or cannot be reached.
        UsageError: The id is malformed.
    """
    return await find_engine(engine, engine_options).remove(check_id(sandbox_id))


async def prune_sandboxes(
    engine: str = "docker",
    *,
    spare: Collection[str] = (),
    labels: Mapping[str, str] | None = None,
    engine_options: Mapping[str, JsonValue] | None = None,
) -> list[SandboxInfo]:
    """Remove the sandboxes that have stopped or will never start, and what dead hosts left behind.

    Args:
        engine: The engine to ask, as in `SandboxSpec`.
        spare: Ids of sandboxes to leave alone.
        labels: Remove only sandboxes that have all of these labels.
        engine_options: Its settings, as in `SandboxSpec`.

    Returns:
        The sandboxes that were removed.

    Raises:
        EngineError: The engine refused, or cannot be reached.
    """
    abandoned = datetime.now(UTC) - START_TIMEOUT
    dead = [
        info
        for info in await list_sandboxes(engine, labels=labels, engine_options=engine_options)
        if info.id not in spare
        and (info.state == "stopped" or (info.state == "starting" and info.created < abandoned))
    ]
    chosen = find_engine(engine, engine_options)
    # Not by force: one may have been started again since the listing.
    removed = await asyncio.gather(*(chosen.remove(info.id, force=False) for info in dead))
    await chosen.sweep()
    await in_thread(sweep_tunnels)
    return [info for info, gone in zip(dead, removed, strict=True) if gone]


def snapshots_for(spec: SandboxSpec) -> Snapshots | None:
    """Return the engine's snapshots. None if it takes none, or they would miss this sandbox's writes."""
    if (
        spec.compose
        or spec.read_only
        or hides_files(spec.runtime)
        or not capabilities_of(spec.engine).snapshots
    ):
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
