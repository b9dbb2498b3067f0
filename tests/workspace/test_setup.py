import asyncio
import shutil

import pytest

from harness.sandbox import Mount, SandboxSpec, list_sandboxes, remove_snapshot
from harness.workspace import SetupError, WorkspaceSpec
from harness.workspace.setup import prepare
from tests import foreign_images
from tests.workspace.projects import Session, commit, git, write

pytestmark = pytest.mark.slow

INSTALL = "mkdir node_modules; cp package-lock.json node_modules/installed; touch generated"
EDIT = 'for f in *.cfg; do echo setup >>"$f"; done; rm *.old; echo made >generated'


@pytest.fixture
async def images():
    """Collects setup images, to remove once the test's sandboxes are gone."""
    names = set()
    yield names
    for name in names:
        await remove_snapshot(name)


@pytest.fixture
def spec(own_labels):
    return SandboxSpec(image=foreign_images.busybox(), labels=own_labels)


async def test_setup_runs_once_until_a_lock_file_changes(project, spec, images, create, new_box, tmp_path):
    commit(project, {"package-lock.json": "v1\n", "a": "old\n", "stale/f": ""})
    runs = write(tmp_path / "runs", {"log": ""})
    spec = SandboxSpec.of(spec, mounts=[Mount(runs, "/runs")])

    async def prepared():
        ready = await prepare(spec, WorkspaceSpec(project), f"{INSTALL}; printf x >>/runs/log")
        images.add(ready.sandbox.image)
        return ready

    await asyncio.gather(*(prepared() for _ in range(4)))
    shutil.rmtree(project / "stale")
    write(project, {"a": "new\n"})
    ready = await prepared()
    assert ((runs / "log").read_text(), len(images), ready.setup) == ("x", 1, None)

    session = Session(await new_box(ready.sandbox), create(project, workdir="/workspace"))
    await session.workspace.copy_in(session.box)
    listing = "a generated node_modules package-lock.json"
    assert await session.run("echo *; cat a node_modules/installed") == f"{listing}\nnew\nv1\n"
    assert await session.turn("true") == session.workspace.baseline

    write(project, {"package-lock.json": "v2\n"})
    await prepared()
    assert ((runs / "log").read_text(), len(images)) == ("xx", 2)


async def test_a_failure_shows_the_output_and_leaves_nothing(project, spec):
    with pytest.raises(SetupError, match=r"(?s)exit code 3:\nno such package.*allow_hosts"):
        await prepare(spec, WorkspaceSpec(project), "echo no such package >&2; exit 3")
    assert not [found for found in await list_sandboxes() if spec.labels.items() <= found.labels.items()]


async def test_with_no_snapshots_setup_runs_in_the_sessions_own_sandbox(project, spec, create, new_box):
    workspace = create(write(project, {"package-lock.json": "v1\n", "a": "mine\n"}), workdir="/workspace")
    ready = await prepare(SandboxSpec.of(spec, read_only=True), workspace.spec, INSTALL)
    session = Session(await new_box(ready.sandbox), workspace)
    await workspace.copy_in(session.box, setup=ready.setup)
    assert await session.run("cat a node_modules/installed generated") == "mine\nv1\n"
    assert await session.turn("true") == workspace.baseline


@pytest.mark.parametrize("cached", [True, False], ids=["cached", "in-the-session"])
async def test_setups_edits_stay_and_are_in_the_diff_only_once_the_agent_adds_to_them(
    project, spec, images, create, new_box, cached
):
    commit(project, {"a.cfg": "mine\n", "b.cfg": "mine\n", "c.old": ""})

    async def sandbox():
        ready = await prepare(SandboxSpec.of(spec, read_only=not cached), WorkspaceSpec(project), EDIT)
        images.update([ready.sandbox.image] if cached else [])
        return await new_box(ready.sandbox), ready.setup

    box, setup = await sandbox()
    session = Session(box, create(project, workdir="/workspace"))
    await session.workspace.copy_in(box, setup=setup)
    assert await session.run("echo *; cat a.cfg") == "a.cfg b.cfg generated\nmine\nsetup\n"
    assert await session.turn("true") == session.workspace.baseline
    last = await session.turn("echo agent >>b.cfg; echo agent >>generated")
    assert session.changed() == {"b.cfg": "modified", "generated": "added"}
    git(project, "apply", "--check", stdin=session.workspace.diff())

    session.box, setup = await sandbox()
    await session.workspace.restore(session.box, setup=setup)
    assert await session.run("ls; cat *") == (
        "a.cfg\nb.cfg\ngenerated\nmine\nsetup\nmine\nsetup\nagent\nmade\nagent\n"
    )
    assert await session.turn("true") == last


async def test_a_file_that_setup_edits_is_never_stale(project, spec, images, create, new_box):
    for version in ("first", "second"):
        write(project, {"a.cfg": f"{version}\n", "c.old": ""})
        images.add((ready := await prepare(spec, WorkspaceSpec(project), EDIT)).sandbox.image)
    session = Session(await new_box(ready.sandbox), create(project, workdir="/workspace"))
    await session.workspace.copy_in(session.box)
    assert await session.run("cat a.cfg") == "second\nsetup\n"
