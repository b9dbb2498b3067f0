import subprocess

import pytest

from tests.workspace.commits.sessions import forked, left_behind, named, partial_clone
from tests.workspace.projects import commit, git


@pytest.mark.parametrize("without", ["tree:0", "blob:none"])
async def test_a_partial_clone_has_its_log_and_a_blame(project, start, tmp_path, without):
    partial_clone(tmp_path, project, without)
    objects = git(project, "count-objects", "-v")
    session = await start(project)
    assert await session.run("git status -s; git log -p >/dev/null && git log --format=%s") == "3\n2\n1\n"
    assert (
        await session.run("git blame --porcelain d/a >/tmp/blame && grep summary /tmp/blame") == "summary 3\n"
    )
    await session.turn("git checkout -qb fix; echo 4 >>d/a; git commit -qam Four")
    assert (named(session), left_behind(session)) == ({"fix": ["Four"]}, set())
    assert (
        await (await forked(session)).run("git blame d/a >/dev/null && git log --format=%s")
        == "Four\n3\n2\n1\n"
    )
    assert git(project, "count-objects", "-v") == objects


@pytest.mark.slow
@pytest.mark.parametrize("without", ["tree:0", "blob:none"])
async def test_a_subfolder_of_a_partial_clone_starts(project, start, tmp_path, without):
    session = await start(partial_clone(tmp_path, project, without) / "d")
    assert await session.run("git status -s; git log -1 --format=%s") == "3\n"


@pytest.mark.parametrize(
    ("begin", "finish"),
    [
        pytest.param("merge fix", "commit --no-edit", marks=pytest.mark.slow),
        ("rebase fix", "rebase --continue"),
        pytest.param("rebase --apply fix", "rebase --continue", marks=pytest.mark.slow),
        pytest.param("cherry-pick fix~ fix", "cherry-pick --continue", marks=pytest.mark.slow),
    ],
)
async def test_an_operation_under_way_in_the_folder_is_so_in_the_sandbox(project, start, begin, finish):
    git(commit(project, {"a": "1\n"}), "checkout", "-qb", "fix")
    git(commit(commit(project, {"a": "2\n"}, "Two"), {"b": ""}, "More"), "checkout", "-q", "-")
    commit(project, {"a": "3\n"}, "Three")
    subprocess.run(
        ["git", "-c", "user.name=x", "-c", "user.email=x", *begin.split()], cwd=project, check=False
    )
    git(project, "branch", "-D", "fix")
    session = await start(project)
    assert await session.run("git status") == git(project, "status")
    assert await session.turn("true") == session.workspace.baseline
    await session.turn(f"echo 4 >a; git add a; GIT_EDITOR=true git {finish}")
    assert await session.run("git status -s; git ls-tree --name-only HEAD") == "a\nb\n"
    assert len(named(session)) == 1
