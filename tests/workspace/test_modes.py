import os

import pytest

from harness.errors import HarnessError, UsageError
from harness.sandbox import Mount, SandboxSpec
from harness.workspace import Workspace, WorkspaceError, WorkspaceSpec, survey
from harness.workspace.setup import prepare
from tests import foreign_images
from tests.workspace.projects import Session, commit, contents, git, write

IMAGE_PROJECT = (
    "mkdir -p {0}; cd {0}; git init -q; echo image >a; echo image >b; echo 1 >tracked.o; git add .; "
    "git -c user.name=A -c user.email=a commit -qm Image; echo '*.o' >.gitignore; touch built.o"
)


async def test_an_image_with_no_shell_and_no_git_is_enough(project, create, new_box):
    workspace = create(commit(project, {"a": "1\n"}), workdir="/workspace")
    box = await new_box(foreign_images.no_shell())
    await workspace.copy_in(box)
    await box.write_file("/workspace/a", b"2\n")
    await workspace.checkpoint(box)
    assert workspace.apply() == ["a"]


async def test_the_images_user_owns_the_copy_and_cannot_hide_work(project, create, new_box):
    workspace = create(commit(project, {"d/a": "1\n"}), workdir="/srv/app")
    ready = await prepare(SandboxSpec(image=foreign_images.non_root()), workspace.spec)
    session = Session(await new_box(ready.sandbox), workspace)
    await workspace.copy_in(session.box)
    assert await session.run("find . ! -user 4321") == ""
    await session.turn("echo 2 >d/a; chmod 0 d/a d")
    assert session.changed() == {"d/a": "modified"}


async def test_read_only_folders_that_a_check_leaves_do_not_stop_the_reset(project, create, new_box):
    workspace = create(commit(project, {"d/a": "1\n"}), workdir="/srv/app")
    ready = await prepare(SandboxSpec(image=foreign_images.non_root()), workspace.spec)
    session = Session(await new_box(ready.sandbox), workspace)
    await workspace.copy_in(session.box)
    await session.run(
        "mkdir out pipes; mkfifo pipes/p; echo 2 | tee d/a first out/b pipes/c; chmod 555 d out"
    )
    await workspace.discard_late_changes(session.box)
    assert await session.run("cat d/a; ls . pipes") == "1\n.:\nd\npipes\n\npipes:\np\n"
    assert [each.path for each in workspace.left_behind()] == ["d/a", "first", "out/b", "pipes/c"]


async def test_the_copy_is_laid_over_the_images_own_folder(project, create, box):
    session = Session(box, create(commit(project, {"a": "mine\n", "c": ""})))
    await box.run(IMAGE_PROJECT.format(session.workspace.spec.workdir))
    await session.workspace.copy_in(box)
    assert await session.run("cat a b; git log --all --format=%s") == "mine\nimage\nFirst\n"
    await session.turn("echo 2 >a")
    assert session.changed() == {"a": "modified"}


@pytest.mark.parametrize("make", [commit, write])
async def test_a_file_that_only_the_image_has_is_work_once_the_agent_changes_it(project, create, box, make):
    session = Session(box, create(make(project, {"a": "mine\n", ".gitignore": "*.o\n"})))
    await box.run(IMAGE_PROJECT.format(session.workspace.spec.workdir) + "; touch untouched")
    await session.workspace.copy_in(box)
    last = await session.turn("echo agent >>b; echo agent >>built.o")
    assert session.changed() == {"b": "added"}

    await session.run("touch untouched")  # A snapshot does not keep times exactly.
    session.workspace = Workspace(session.workspace.folder)
    await session.workspace.restore(box)
    assert await session.turn("test -e untouched") == last
    assert session.workspace.apply() == ["b"]
    assert (project / "b").read_text() == "image\nagent\n"


@pytest.mark.parametrize("mode", ["copy", "no-copy"])
async def test_the_images_user_gets_a_workdir_that_root_filled(project, create, new_box, mode):
    box = await new_box(foreign_images.non_root())
    await box.run("mkdir -p /app/d; echo image >/app/d/a", user="0")
    session = Session(box, create(write(project, {"d/a": "mine\n"}), workdir="/app", mode=mode))
    await session.workspace.copy_in(box)
    await session.turn("echo agent >>d/a && touch new")
    assert session.changed() == {"d/a": "modified", "new": "added"}


async def test_with_no_root_what_cannot_be_read_is_named_and_the_rest_is_kept(project, create, new_box):
    box = await new_box(
        foreign_images.non_root(), engine_options={"host_config": {"CapAdd": ["SETUID", "SETGID", "CHOWN"]}}
    )
    session = Session(
        box, create(write(project, dict.fromkeys(["d/a", "x/b", "c", "e"], "1")), workdir="/srv/app")
    )
    await session.workspace.copy_in(box)
    await session.turn("echo 2 >d/a; echo 2 >e; chmod 0 d c; chmod 400 x")
    assert session.changed() == {"e": "modified"}
    assert dict(session.workspace.left_behind()) == dict.fromkeys(["c", "d", "x"], "unreadable")
    await session.turn("chmod 700 d x; chmod 600 c")
    assert (session.changed(), session.workspace.left_behind()) == ({"d/a": "modified", "e": "modified"}, [])


async def test_no_copy_takes_the_folder_as_it_stands_and_restores_only_what_changed(create, box):
    session = Session(box, create(None))
    workdir = session.workspace.spec.workdir
    await box.run(IMAGE_PROJECT.format(workdir))
    await session.workspace.copy_in(box)
    last = await session.turn("rm a; echo 2 >tracked.o; echo 2 >built.o; touch new")
    assert session.changed() == {"a": "deleted", "tracked.o": "modified", "new": "added"}

    await box.run(f"rm -r {workdir}; {IMAGE_PROJECT.format(workdir)}; touch -d @1000 b")
    resumed = Session(box, Workspace(session.workspace.folder))
    await resumed.workspace.restore(box)
    assert await resumed.run("ls; cat tracked.o; stat -c %Y b") == "b\nbuilt.o\nnew\ntracked.o\n2\n1000\n"
    assert await resumed.turn("true") == last


async def test_a_mount_is_live_but_for_git_and_its_fork_is_a_copy(project, new_box, box, tmp_path):
    write(commit(project, {"a": "1\n"}), {".env": "SECRET"}).chmod(0o700)
    found = survey(WorkspaceSpec(project, workdir=f"/work/{tmp_path.name}", mode="mount"))
    assert found.notices == ["The sandbox can read what look like secrets: .env."]
    workspace = Workspace.create(tmp_path / "parent", found)
    session = Session(await new_box((await prepare(SandboxSpec(), found.spec)).sandbox), workspace)
    await workspace.copy_in(session.box)
    await session.turn("echo 2 >a && touch new && ! touch .git/hooks/pre-commit && ! mv .git x")
    assert (project / "new").stat().st_uid == os.getuid()
    assert session.changed() == {"a": "modified", "new": "added"}
    assert (workspace.has_unapplied(), workspace.apply()) == (False, [])

    fork = Session(box, workspace.fork(tmp_path / "fork"))
    assert (await prepare(SandboxSpec(), fork.workspace.spec)).sandbox.mounts == ()
    await fork.workspace.restore(box)
    await fork.turn("test ! -e .env && echo 3 >a")
    assert (project / "a").read_text() == "2\n"
    assert fork.workspace.apply() == ["a"]


@pytest.mark.parametrize("checkpoint", ["--output=x", "HEAD", "0" * 40])
def test_a_wrong_checkpoint_is_an_error(project, create, checkpoint):
    with pytest.raises(HarnessError):
        create(project).diff(checkpoint)


async def test_the_hosts_files_are_never_overwritten_through_a_mount(project, create, new_box, tmp_path):
    live = commit(tmp_path / "live", {"a": "live\n"})
    box = await new_box(mounts=[Mount(live, "/work/live")])
    write(project, {"a": "copy\n", "live/a": "copy\n"})
    for workdir in ("/work/live", "/work"):
        with pytest.raises(UsageError, match="would overwrite"):
            await create(project, workdir=workdir).copy_in(box)

    watching = create(None, workdir="/work/live")
    around = create(write(tmp_path / "other", {"b": ""}), workdir="/work")
    for workspace in (watching, around):
        await workspace.copy_in(box)
    write(live, {"a": "newer\n", "made": ""})
    for workspace in (watching, around):
        await workspace.restore(box)
    assert git(live, "status", "--porcelain") == " M a\n?? made\n"
    assert await around.checkpoint(box) == around.baseline
    with pytest.raises(WorkspaceError, match="its parent shares"):
        await watching.fork(tmp_path / "fork").restore(box)


async def test_on_the_host_engine_a_copy_needs_a_folder_of_its_own(project, create, new_box, tmp_path):
    box = await new_box(engine="host")
    commit(project, {"a": "1\n"})
    for workdir in (project, project / "inner", tmp_path, commit(tmp_path / "another", {"a": ""})):
        with pytest.raises(UsageError, match="would overwrite"):
            await create(project, workdir=str(workdir)).copy_in(box)
    workspace = create(project, workdir=str(tmp_path / "copy"))
    await workspace.copy_in(box)
    await workspace.fork(tmp_path / "fork", workdir=str(tmp_path / "second")).restore(box)
    assert contents(tmp_path / "copy") == contents(tmp_path / "second") == contents(project)
