"""Lists, removes and prunes the sandboxes on an engine, whichever process made them."""

import asyncio
from collections.abc import Collection, Mapping
from datetime import UTC, datetime, timedelta

from pydantic import JsonValue

from harness.concurrency import in_thread
from harness.sandbox.engine import SandboxInfo, find_engine
from harness.sandbox.ticket import check_id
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
