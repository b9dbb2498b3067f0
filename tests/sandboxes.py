"""Real sandboxes for tests. Those that last the session are shared: work in a folder of your own."""

import asyncio
import secrets

import pytest

from harness.sandbox import Sandbox

ROUTES = ("direct", "tunnel")


@pytest.fixture(scope="session")
async def box(anyio_backend):
    """The default image, on the direct route."""
    async with Sandbox.open(route="direct") as sandbox:
        yield sandbox


@pytest.fixture(scope="session")
async def tunnel_box(anyio_backend):
    async with Sandbox.open(route="tunnel") as sandbox:
        yield sandbox


@pytest.fixture(params=ROUTES)
def route(request):
    return request.param


@pytest.fixture
def routed_box(route, box, tunnel_box):
    """The default image, once on each route."""
    return box if route == "direct" else tunnel_box


@pytest.fixture
def own_labels():
    """Labels that tell this test's sandboxes from all others on the engine."""
    return {"farhand.test": secrets.token_hex(6)}


@pytest.fixture
async def new_box(own_labels):
    """`await new_box(image, **options)` makes a sandbox with `own_labels`, destroyed when the test ends."""
    made = []

    async def make(image=None, **options):
        labels = {**own_labels, **options.pop("labels", {})}
        made.append(await Sandbox.create(image, labels=labels, **options))
        return made[-1]

    yield make
    await asyncio.gather(*(sandbox.destroy() for sandbox in made))
