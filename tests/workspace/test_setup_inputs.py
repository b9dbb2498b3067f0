"""A cached setup is never stale in silence."""

import pytest

from harness.home import state_folder
from harness.sandbox import Sandbox, SandboxSpec, remove_snapshot
from harness.workspace import WorkspaceSpec
from harness.workspace.setup import changed_since_setup, prepare
from harness.workspace.store.layout import Layout
from harness.workspace.sync import setup_reads
from harness.workspace.sync.setup_cache import SetupInputs, SetupRecord, edited_by_setup, run_recorded
from harness.workspace.sync.setup_reads import Reads, run_watched
from tests import foreign_images
from tests.workspace.projects import Session, commit, git, write

PROJECT = {"install.sh": "mkdir -p /opt; cp -r src /opt/app\n", "src/a.py": "good\n", "docs/guide.md": ""}


@pytest.fixture
async def prepared(own_labels):
    """Gives the spec of a sandbox that is set up. Ask for it before `new_box`, so that it ends later."""
    images = set()

    async def make(workspace, command="sh install.sh", image=None, **options):
        spec = SandboxSpec(image=image or foreign_images.busybox(), labels=own_labels, **options)
        ready = await prepare(spec, workspace, command)
        images.add(ready.sandbox.image)
        return ready.sandbox

    yield make
    for image in images:
        await remove_snapshot(image)


@pytest.mark.parametrize(
    ("command", "files", "folders"),
    [
        ("test -d src", "", ""),
        ("cat 'src/a b'", "src/a b", ""),
        ("./tool", "tool", ""),
        ("echo src/*", "", "src"),
        ("ls", "", "."),
        ("ln src/deep/c $(mktemp -u)", "src/deep/c", ""),
        ("mv src/deep $(mktemp -u)", "src/deep/c", "src/deep"),
    ],
)
async def test_each_way_to_use_a_file_is_seen(project, start, box, command, files, folders):
    write(project, {"src/a b": "", "src/deep/c": "", "tool": "#!/bin/sh\n", "other/d": ""})
    (project / "tool").chmod(0o755)
    session = await start(project)
    reads = await run_watched(box, session.workspace.spec.workdir, command)
    listed = {b"" if folders == "." else folders.encode()} if folders else set()
    assert reads == Reads({files.encode()} - {b""}, listed)


async def test_every_file_counts_if_the_watcher_is_lost(project, start, box, monkeypatch):
    workdir = (await start(write(project, {"a": ""}))).workspace.spec.workdir
    monkeypatch.setattr(setup_reads, "PYTHON", ("/missing",))
    assert (await run_watched(box, workdir, "touch ran")).everything
    assert (await box.run(["ls", workdir])).stdout == b"a\nran\n"


def _add_commit(project):
    git(project, "commit", "--allow-empty", "-qm", "More")


@pytest.mark.parametrize(
    ("reads", "change", "is_stale"),
    [
        (Reads(frozenset([b"src/a.py"])), {"src/a.py": "broken"}, True),
        (Reads(frozenset([b"src/a.py"])), lambda project: (project / "src/a.py").chmod(0o755), True),
        (Reads(frozenset([b"src/a.py"])), lambda project: (project / "src/a.py").unlink(), True),
        (Reads(frozenset([b"src/a.py"])), {"src/b.py": "", "docs/guide.md": "new"}, False),
        (Reads(frozenset([b"made"])), {"made": "the user's own"}, True),
        (Reads(folders=frozenset([b"src"])), {"src/new/b.py": ""}, True),
        (Reads(folders=frozenset([b"src"])), {"src/a.py": "new", "docs/new.md": ""}, False),
        (Reads(), {"web/package-lock.json": ""}, True),
        (Reads(frozenset([b".git/packed-refs"])), _add_commit, True),
        (Reads(frozenset([b".git/config", b".git/HEAD"])), _add_commit, False),
        (Reads(frozenset([b"node_modules/m.js"])), {"node_modules/m.js": "new"}, True),
        (Reads(everything=True), {"node_modules/m.js": "new"}, True),
        (Reads(everything=True), {"docs/new.md": ""}, True),
        (Reads(everything=True), {}, False),
    ],
)
def test_an_image_serves_until_what_was_read_changes(project, create, reads, change, is_stale):
    write(commit(project, PROJECT), {"node_modules/m.js": ""})

    def recipe():
        return SetupInputs(
            SandboxSpec(), Layout(create(project, include=["node_modules"]).folder), "make install"
        )

    name = recipe().new_name("base", SetupRecord(reads))
    change(project) if callable(change) else write(project, change)
    assert recipe().cached_names("base") == ([] if is_stale else [name])


def test_a_variables_value_counts_and_is_not_stored(project, create):
    layout = Layout(create(project).folder)

    def recipe(value):
        return SetupInputs(SandboxSpec(env={"MODE": value}), layout, "make install")

    name = recipe("production").new_name("base", SetupRecord(Reads()))
    assert (recipe("production").cached_names("base"), recipe("test").cached_names("base")) == ([name], [])
    records = state_folder() / "setups"
    assert not any(b"production" in path.read_bytes() for path in records.iterdir())
    assert (records / "key").stat().st_mode & 0o077 == 0
    (records / "key").unlink()
    assert recipe("production").new_name("base", SetupRecord(Reads())) != name


def test_an_image_with_no_record_of_its_reads_is_not_taken_for_a_setup():
    write(state_folder(), {f"setups/{'a' * 32}": b"edited\0"})
    assert edited_by_setup(f"farhand-setup:{'a' * 32}") is None


async def test_the_agents_changes_to_what_setup_read_are_named(project, create, tmp_path):
    workspace = create(write(project, PROJECT | {"src/b.py": ""}), workdir=str(tmp_path / "work"))
    async with Sandbox.open(engine="host") as box:
        session = Session(box, workspace)
        await workspace.copy_in(box)
        install = f"ls; cp -r src {tmp_path}/installed"
        await run_recorded(box, Layout(workspace.folder), workspace.spec.workdir, install, workspace.baseline)
        harmless = await session.turn("echo more >>docs/guide.md; touch src/notes.md docs/conf.py try.py")
        await session.turn("echo broken >src/a.py; rm src/b.py; mkdir src/new; touch src/new/c.py")
    assert changed_since_setup(workspace, harmless) == []
    assert changed_since_setup(workspace) == ["src/a.py", "src/b.py", "src/new/c.py"]


@pytest.mark.slow
async def test_an_installed_copy_is_of_the_sessions_own_files(project, create, prepared, new_box):
    async def installed(spec):
        return (await (await new_box(spec)).run("cat /opt/app/*")).stdout

    first = create(commit(project, PROJECT), workdir="/workspace")
    good = await prepared(first)
    write(project, {"docs/guide.md": "new"})
    assert await prepared(WorkspaceSpec(project)) == good
    write(project, {"src/a.py": "broken\n"})
    assert await installed(await prepared(WorkspaceSpec(project))) == b"broken\n"

    session = Session(await new_box(good), first)
    await first.copy_in(session.box)
    await session.turn("echo agent >src/a.py; echo agent >docs/guide.md")
    assert changed_since_setup(first) == ["src/a.py"]
    await session.box.destroy()

    # A resume or a fork, after the user has gone on and the image has been pruned.
    assert await prepared(first) == good
    assert await remove_snapshot(good.image)
    assert await installed(await prepared(first)) == b"good\n"


@pytest.mark.slow
async def test_reads_are_seen_for_a_user_who_is_not_root(project, prepared):
    options = {"command": "cat src/* >installed", "image": foreign_images.non_root()}
    spec = await prepared(WorkspaceSpec(write(project, PROJECT)), **options)
    assert SetupRecord.of_image(spec.image).reads == Reads({b"src/a.py", b"installed"}, {b"src"})


@pytest.mark.slow
@pytest.mark.parametrize("volume", ["/srv", "/srv/app", "/srv/app/deps"])
async def test_what_setup_writes_in_a_volume_is_kept(project, create, prepared, new_box, volume):
    image = foreign_images.with_config(Volumes={volume: {}})
    write(project, {"a": "old\n", "stale": ""})
    command = "mkdir -p deps; echo installed >deps/lib"
    spec = await prepared(create(project, workdir="/srv/app"), command, image)
    (write(project, {"a": "new\n"}) / "stale").unlink()
    workspace = create(project, workdir="/srv/app")
    assert await prepared(workspace, command, image) == spec
    session = Session(await new_box(spec), workspace)
    await workspace.copy_in(session.box)
    assert await session.run("echo *; cat a deps/lib") == "a deps\nnew\ninstalled\n"
    await session.turn("true")
    assert session.changed() == {}
