"""Runs coroutines side by side, and leaves no task behind: `race`, `together` and `stop`."""

import asyncio
from collections.abc import Collection, Coroutine
from typing import Any


async def race(*work: Coroutine[Any, Any, object]) -> None:
    """Run all until one returns or raises, then stop the others. The first to be named wins a tie."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await stop(tasks)
    next(task for task in tasks if task in done).result()


async def together(*work: Coroutine[Any, Any, object]) -> None:
    """Run all to their end, or until one raises. Unlike a task group, raise that error as it is."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        await stop(tasks)


async def stop(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel tasks and wait for them. What they raise is discarded."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
