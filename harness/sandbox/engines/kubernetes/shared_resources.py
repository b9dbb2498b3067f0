"""Shares a resource, such as an HTTP session, among the tasks of an event loop by counting its users."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import asynccontextmanager
from typing import Generic, TypeVar

from harness.concurrency import to_completion

T = TypeVar("T")


class SharedResources(Generic[T]):
    """Resources by name, each open for as long as it has a user."""

    def __init__(self, close: Callable[[T], Awaitable[object]]) -> None:
        self._close = close
        self._resources: dict[Hashable, T] = {}
        self._users: Counter[Hashable] = Counter()

    @asynccontextmanager
    async def use(self, name: Hashable, make: Callable[[], T]) -> AsyncIterator[T]:
        """The first to enter makes the thing, and the last to leave closes it."""
        key = (asyncio.get_running_loop(), name)
        if key not in self._resources:
            self._resources[key] = make()
        self._users[key] += 1
        try:
            yield self._resources[key]
        finally:
            self._users[key] -= 1
            if not self._users[key]:
                del self._users[key]
                await to_completion(self._close(self._resources.pop(key)))
