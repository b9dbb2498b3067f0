"""What engines say they can do, and engines of a user's own."""

import re
from pathlib import Path

import pytest

from harness import Hooks, UsageError
from harness.sandbox import Sandbox, SandboxSpec, list_sandboxes
from harness.sandbox.check import check
from harness.sandbox.engine import capabilities_of, find_engine
from harness.sandbox.engines.docker.engine import DockerEngine, find_docker
from harness.sandbox.engines.host import HostEngine
from harness.sandbox.inventory import snapshots_for

BUILT_IN = ("docker", "kubernetes", "host")


class PlainInstance:
    """Has only the members that the `Instance` protocol requires."""

    def __init__(self, inner):
        self._inner = inner
        for name in ("route", "starting", "address", "ended", "stop", "close"):
            setattr(self, name, getattr(inner, name))

    async def restart(self, token_hash):
        await self._inner.restart(token_hash)


class PlainEngine:
    """Declares no capabilities."""

    snapshots = None

    def __init__(self, options):
        self._inner = HostEngine(options)
        self.list, self.remove, self.sweep = self._inner.list, self._inner.remove, self._inner.sweep

    def instance(self, sandbox_id, spec):
        return PlainInstance(self._inner.instance(sandbox_id, spec))


class OwnHost(HostEngine):
    pass


class OwnDocker(DockerEngine):
    pass


async def test_an_engine_that_declares_nothing_runs_and_restarts_sandboxes(new_box, own_labels):
    name = f"{__name__}:PlainEngine"
    assert capabilities_of(name).isolates
    box = await new_box(engine=name, keep=True)
    await box.write_file("note", "kept")
    with pytest.raises(UsageError, match="Snapshots need"):
        await box.snapshot()
    await box.stop()
    async with Sandbox.attach(box.ticket, restart=True) as again:
        assert (await again.run("cat note")).stdout == b"kept"
    assert [info.id for info in await list_sandboxes(name, labels=own_labels)] == [box.id]


async def test_an_engine_is_known_by_what_it_declares_and_not_by_its_name(new_box):
    async def allow(host, port):
        return True

    name = f"{__name__}:OwnHost"
    assert not (await new_box(engine=name, hooks=Hooks(ask_host=allow))).spec.has_proxy
    with pytest.raises(UsageError, match="A check writes files"):
        await check(engine=name)
    assert find_docker(name, {}) is None
    assert isinstance(find_docker(f"{__name__}:OwnDocker", {}), OwnDocker)
    assert snapshots_for(SandboxSpec(engine=f"{__name__}:OwnDocker"))


def test_an_engine_that_cannot_be_imported_fails_only_when_it_is_made():
    assert capabilities_of("nowhere:Engine").isolates
    with pytest.raises(UsageError, match="cannot be loaded"):
        find_engine("nowhere:Engine")


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_engine_has_snapshots_if_it_says_so(name):
    assert capabilities_of(name).snapshots == (find_engine(name).snapshots is not None)


def test_the_manual_agrees_with_the_engines():
    page = (Path(__file__).parents[2] / "docs/sandboxes.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|.*\| (yes|no) \| (yes|no) \| (yes|no) \|$", page, re.MULTILINE)
    assert len(rows) == 5
    for field, *cells in rows:
        assert [getattr(capabilities_of(name), field) for name in BUILT_IN] == [c == "yes" for c in cells]
