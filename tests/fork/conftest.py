import asyncio

import pytest

from tests.compose.conftest import busybox, write

__all__ = ["busybox", "write"]


@pytest.fixture
async def fork():
    """`await fork(box, n)` makes copies that are destroyed when the test ends."""
    made = []

    async def make(box, n=1):
        made.extend(copies := await box.fork(n))
        return copies

    yield make
    await asyncio.gather(*(copy.destroy() for copy in made))
