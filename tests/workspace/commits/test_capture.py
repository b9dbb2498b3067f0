import errno
import os
import random
import shutil

import pytest

from harness.workspace.commits import git_dir
from harness.workspace.commits.state import Attachments
from harness.workspace.git import Git
from harness.workspace.store.layout import Layout
from tests import foreign_images
from tests.workspace.commits.sessions import (
    EVERYTHING,
    forked,
    in_new_image,
    left_behind,
    named,
    reattached,
    start_in_image,
    stored_bytes,
)
from tests.workspace.projects import LINES, Session, commit, git, write

slow = pytest.mark.slow
WORK = """set -e
git checkout -qb fix; echo fixed >a; git commit -qam Fix; git tag -am Release v1; git tag light
echo one >b; git stash -q; echo two >new; git stash -qu
git checkout -q --detach; echo loose >c; git add c; git commit -qm Loose
echo staged >b; git add b; echo edited >b; echo later >planned; git add -N planned; git rm -q --cached c
"""


@pytest.mark.parametrize("ids", ["sha1", pytest.param("sha256", marks=slow)])
async def test_all_kinds_of_work_are_named_and_reach_a_fork(project, start, ids):
    git(project, "init", "-qb", "main", f"--object-format={ids}")
    session = await start(commit(project, {"a": "1\n", "b": "1\n"}))
    checkpoint = await session.turn(WORK)
    found = named(session)
    assert [len(found.pop(f"stash@{{{number}}}")) for number in (0, 1)] == [2, 2]
    assert found == {"HEAD": ["Loose", "Fix"], "fix": ["Fix"], "v1": ["Fix"], "light": ["Fix"]}
    assert not left_behind(session)
    assert await reattached(session).turn("git status") == checkpoint
    fork = await forked(session)
    assert await fork.run(EVERYTHING) == await session.run(EVERYTHING)
    assert await fork.turn("true") == checkpoint
    assert await fork.run("git reset -q --hard; git stash pop -q >&2; cat new") == "two\n"


@pytest.mark.parametrize(
    ("begin", "finish"),
    [
        pytest.param("merge fix", "commit --no-edit", marks=slow),
        pytest.param("rebase fix", "rebase --continue", marks=slow),
        pytest.param("rebase --apply fix", "rebase --continue", marks=slow),
        pytest.param("cherry-pick fix~ fix", "cherry-pick --continue", marks=slow),
    ],
)
async def test_an_operation_under_way_can_be_finished_in_a_fork(project, start, begin, finish):
    session = await start(commit(project, {"a": "1\n"}))
    await session.turn(f"""git checkout -qb fix; echo 2 >a; git commit -qam Two; touch b; git add b
        git commit -qm More; git checkout -q -; echo 3 >a; git commit -qam Three; ! git {begin}""")
    fork = await forked(session)
    assert await fork.run(EVERYTHING) == await session.run(EVERYTHING)
    assert (
        await fork.run(
            f"echo 4 >a; git add a; GIT_EDITOR=true git {finish} >&2 && git ls-tree --name-only HEAD"
        )
        == "a\nb\n"
    )


async def test_a_sandbox_with_later_commits_is_put_back(project, start):
    session = await start(commit(project, {"a": "1\n"}))
    untouched, at_first = await session.run(EVERYTHING), session.workspace.baseline
    earlier = await session.turn("git checkout -qb fix; echo 2 >a; git commit -qam Two")
    then = await session.run(EVERYTHING)
    await session.turn("""git checkout -q --orphan new; git commit -qm Anew; git branch -D fix main master
        git reflog expire --expire=now --all; git gc -q --prune=now; git init -q inner""")
    for checkpoint, expected in ((earlier, then), (at_first, untouched)):
        await reattached(session).workspace.restore(session.box, checkpoint)
        assert await session.run(EVERYTHING + "test ! -e inner/.git") == expected


async def test_a_look_at_an_unchanged_repository_runs_no_git(project, start, monkeypatch):
    session = await start(commit(project, {"a": "1\n"}))
    started = []
    start_git = Git.start
    monkeypatch.setattr(
        Git, "start", lambda *given, **more: started.append(given[1]) or start_git(*given, **more)
    )
    assert await session.turn("git log") == session.workspace.baseline
    assert not started
    assert (
        await session.turn("git status; git reset -q --hard; git pack-refs --all")
        == session.workspace.baseline
    )
    checkpoint = await session.turn("git commit -q --allow-empty -m Empty")
    assert "pack-objects" in started
    started.clear()
    assert await session.turn("git log") == checkpoint
    assert not started


@pytest.mark.parametrize("in_image", [False, pytest.param(True, marks=slow)])
async def test_a_repack_does_not_store_the_history_again(box, create, project, start, in_image):
    commit(project, {"old": os.urandom(1 << 20), "d/kept": os.urandom(1 << 20), "d/a": LINES})
    (project / "old").unlink()
    git(commit(commit(project, {}, "Second"), {"b": "1"}, "Third"), "gc", "-q")
    session = await (start_in_image(box, create, project) if in_image else start(project))
    before = stored_bytes(session)
    await session.turn("git checkout -qb fix HEAD~; echo 1 >>d/a; git commit -qam One")
    await session.turn(
        "git checkout -qb old HEAD~2; git mv old d; git commit -qm Two; git checkout -q fix; git gc -q"
    )
    assert stored_bytes(session) - before < 100_000
    assert named(session) == {"fix": ["One"], "old": ["Two"]}
    expected = await session.run(EVERYTHING)
    session = await (in_new_image(session, project) if in_image else forked(session))
    assert await session.run(EVERYTHING) == expected


@slow
async def test_submodules_and_new_repositories_keep_their_commits(project, start, tmp_path):
    library = commit(tmp_path / "library", {"lib.py": "1\n"}, "Library")
    git(commit(project, {"a": "1"}), "submodule", "add", library, "lib")
    session = await start(commit(project, {}, "Second"))
    await session.turn("""set -e; export GIT_{AUTHOR,COMMITTER}_{NAME,EMAIL}=x
        (cd lib; git checkout -qb fix; echo 2 >lib.py; git commit -qam Inner)
        git init -qb main made; (cd made; touch m; git add m; git commit -qm Made)
        git -c protocol.file.allow=always submodule add -q "$PWD/made" added
        (cd added; git commit -q --allow-empty -m Added)""")
    assert named(session) == {"lib:fix": ["Inner"], "made:main": ["Made"], "added:main": ["Added"]}
    script = "for each in . lib made added; do (cd $each; git log --all --format=%H%d; git status -s); done"
    assert await (await forked(session)).run(script) == await session.run(script)


@slow
async def test_git_init_in_a_plain_project_is_noticed(project, start):
    (project / "a").write_text("1")
    session = await start(project)
    await session.turn("git init -qb main; git add a; git -c user.name=x -c user.email=x commit -qm Begin")
    assert named(session) == {"main": ["Begin"]}
    assert (
        await (await forked(session)).run("git commit -q --amend -m Again; git log --format=%s") == "Again\n"
    )


@slow
async def test_the_detached_head_of_a_linked_worktree_is_kept(project, start):
    session = await start(commit(project, {"a": "1"}))
    await session.turn(
        "git worktree add -q --detach $PWD-side; git -C $PWD-side commit -q --allow-empty -m Side"
    )
    assert "Side" in await (await forked(session)).run("git log --all --format=%s")
    assert list(named(session).values()) == [["Side"]]


async def test_a_linked_worktree_in_the_workdir_is_stored_and_named_but_not_in_the_diff(project, start):
    session = await start(commit(project, {"a": "1\n", "b": "2\n", ".gitignore": "*.log\n"}))
    await session.turn("git worktree add -q side; echo edited >side/a; echo new | tee side/c side/x.log")
    await session.turn("rm b")
    fork = await forked(session)
    await fork.turn("touch d")
    assert fork.changed() == {"b": "deleted", "d": "added"}
    stored = {each.path: each.reason for each in fork.workspace.left_behind() if each.stored}
    linked = dict.fromkeys(["side/.gitignore", "side/a", "side/b", "side/c"], "worktree")
    assert stored == linked | {"side/x.log": "ignored"}
    assert await fork.run("cat side/a side/c") == "edited\nnew\n"
    assert fork.workspace.apply(only=["side/c"], with_ignored=["side/"]) == ["side/c"]


async def test_git_init_in_a_project_with_no_repository_commits_as_a_copy_would(project, start):
    session = await start(write(project, {"a": "1"}))
    await session.turn(
        "mkdir __pycache__; touch __pycache__/x; git init -q; git add -A; git commit -qm First"
    )
    assert (await session.run("git show --format=%an --name-only")).split() == ["Farhand", "a"]
    assert list(named(session).values()) == [["First"]]
    assert await session.run("cd /; git config user.name || echo nobody") == "nobody\n"


async def test_a_tag_on_a_blob_or_a_tree_is_named_and_not_offered_as_a_branch(project, start):
    session = await start(commit(project, {"a": "1"}))
    await session.turn("git tag tree HEAD^{tree}; git tag old HEAD")
    await session.turn("git tag -am Key blob $(echo new | git hash-object -w --stdin)")
    assert named(session) == {"old": []}
    assert left_behind(session) == {".git/refs/tags/blob", ".git/refs/tags/tree"}


async def test_a_forced_file_counts_and_by_products_do_not(project, start):
    session = await start(commit(project, {".gitignore": "*.log\n", "test/node_modules/fixture": "1"}))
    await session.turn("""mkdir __pycache__ .venv
        touch __pycache__/x .venv/y z.pyc test/node_modules/new want.log
        git add -A; git add -f want.log; git commit -qm All""")
    assert (await session.run("git show --format= --name-only")).split() == [
        "test/node_modules/new",
        "want.log",
    ]
    assert session.changed() == {"test/node_modules/new": "added", "want.log": "added"}


@pytest.mark.parametrize("in_image", [pytest.param(False, marks=slow), True])
async def test_a_session_with_no_bookkeeping_gives_up_its_commits(box, create, project, start, in_image):
    commit(project, {"a": "1\n"})
    session = await (start_in_image(box, create, project) if in_image else start(project))
    shutil.rmtree(Layout(session.workspace.folder).git_records)
    await session.run("""touch /tmp/before; echo 2 >a; git commit -qam Earlier
        find .git -type f -newer /tmp/before -exec touch -d '+1 hour' {} +""")
    session = reattached(session)
    await session.turn("true")
    assert list(named(session).values()) == [["Earlier"]]


async def test_a_commit_in_the_middle_of_a_look_is_stored_whole(project, start, monkeypatch):
    session = await start(commit(project, {"a": "1\n"}))
    list_objects = git_dir.SandboxGitDir.list_objects
    interruptions = ["git commit -q --allow-empty -m Two; git gc -q"]

    async def interrupted(self):
        listing = await list_objects(self)
        while interruptions:
            await session.run(interruptions.pop())
        return listing

    monkeypatch.setattr(git_dir.SandboxGitDir, "list_objects", interrupted)
    await session.turn("git checkout -qb fix; git commit -q --allow-empty -m One")
    assert (named(session), left_behind(session)) == ({"fix": ["Two", "One"]}, set())


async def test_the_images_repository_has_an_identity_and_no_diff(box, create, project):
    session = await start_in_image(box, create, commit(project, {"a": "1\n"}))
    assert await session.turn("git status") == session.workspace.baseline
    assert await session.run("git commit -q --allow-empty -m Empty; git log -1 --format=%an") == "Farhand\n"


STEPS = (
    "echo $RANDOM >>a",
    "mkdir -p d; echo $RANDOM >d/$((RANDOM % 3))",
    "git add -A",
    "git add -N .",
    "git commit -qam Step",
    "git commit -q --amend -m Amended",
    "git checkout -qb b/$RANDOM",
    "git checkout -q -",
    "git checkout -q --detach HEAD~",
    "git tag -am Tag t$RANDOM",
    "git stash -qu",
    "git stash pop -q",
    "git merge --no-edit --autostash @{-1}",
    "git reset -q --hard HEAD~",
    "git branch -D @{-1}",
    "git gc -q --prune=now",
    "git update-index --split-index",
    "git update-index --index-version 4",
    "git update-index --assume-unchanged b",
    "git rm -q --cached b",
)


@slow
@pytest.mark.parametrize("seed", [2, 8])
async def test_a_fork_of_any_turn_has_the_git_of_that_turn(project, start, seed):
    chance = random.Random(seed)
    session = await start(commit(commit(project, {"a": "1\n", "b": "1\n"}), {"a": "2\n"}, "Second"))
    turns = {}
    for turn in range(8):
        script = f"RANDOM={seed}{turn}; {'; '.join(chance.choices(STEPS, k=5))}; true"
        checkpoint = await session.turn(script)
        turns[checkpoint] = await session.run(EVERYTHING)
        assert not left_behind(session), script
    for checkpoint, expected in turns.items():
        assert await (await forked(session, checkpoint)).run(EVERYTHING) == expected


@slow
async def test_commits_outlast_the_container(project, create, new_box):
    workspace = create(commit(project, {"a": "1\n"}))
    first = await new_box()
    await workspace.copy_in(first)
    await Session(first, workspace).turn(
        "git checkout -qb fix; echo 2 >a; git commit -qam Fix; git checkout -q -"
    )
    await first.destroy()
    second = await new_box()
    session = reattached(Session(second, workspace))
    checkpoint = await session.workspace.restore(second)
    assert await session.turn("git log -1 --format=%s fix | grep Fix") == checkpoint
    await session.turn("git checkout -q fix; git commit -q --allow-empty -m More")
    assert named(session) == {"fix": ["More", "Fix"]}


@slow
async def test_commits_pass_through_an_image_with_no_git(project, create, new_box):
    workspace = create(commit(project, {"a": "1\n"}))
    await workspace.copy_in(first := await new_box())
    await Session(first, workspace).turn("echo 2 >a; git commit -qam Fix; echo 3 >a; git stash -q")
    for box, script in (
        (await new_box(image=foreign_images.busybox()), "! command -v git && echo 1 >b"),
        (await new_box(), "git stash pop && grep 3 a && git log -1 --format=%s | grep Fix && git stash"),
    ):
        session = reattached(Session(box, workspace))
        await session.workspace.restore(box)
        await session.turn(script)
        assert (next(iter(named(session).values())), len(named(session))) == (["Fix"], 2)
        assert (session.changed(), left_behind(session)) == ({"a": "modified", "b": "added"}, set())


@slow
async def test_commits_that_the_host_cannot_store_are_named_and_stay_in_the_sandbox(
    project, start, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    session = await start(commit(project, {"a": "1\n"}))
    with monkeypatch.context() as patch:
        patch.setattr(Attachments, "save", full)
        await session.turn("git checkout -qb fix; echo 2 >a; git commit -qam Fix")
        assert (session.changed(), left_behind(session)) == ({"a": "modified"}, {".git/"})
        await session.workspace.discard_late_changes(session.box)
    await session.turn("true")
    assert (named(session), left_behind(session)) == ({"fix": ["Fix"]}, set())


@slow
async def test_a_clone_in_the_workdir_is_kept_and_only_new_commits_are_the_agents(project, start):
    session = await start(commit(commit(project, {"a": "1"}), {"a": "2"}, "Second"))
    await session.turn("""git clone -q --depth=1 file://$PWD shallow; git clone -q . whole; cd shallow
        git checkout -qb fix; git -c user.name=x -c user.email=x commit -q --allow-empty -m Mine""")
    assert (named(session), left_behind(session)) == ({"shallow:fix": ["Mine"]}, set())
    script = "git -C shallow log --format=%s; git -C whole log --format=%s"
    assert await (await forked(session)).run(script) == "Mine\nSecond\nSecond\nFirst\n"
