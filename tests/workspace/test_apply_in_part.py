"""What is applied, what stays, and that `diff` says which."""

import contextlib
import os
import random
import shutil
import stat

import pytest

from harness.errors import UsageError
from harness.workspace import ConflictError, NothingToUndoError
from tests.workspace.projects import LINES, commit, contents, git, write


def permissions(path):
    return stat.S_IMODE(path.stat().st_mode)


async def test_only_leaves_the_rest_unapplied(project, start):
    session = await start(write(project, {"src/a": "0\n", "src/gone": "", "src2": "0\n", "clash": "0\n"}))
    await session.turn("echo 1 | tee src/a src2 clash new; rm src/gone")
    write(project, {"clash": "mine\n"})
    workspace = session.workspace
    assert workspace.apply(only=["src/", project / "new"]) == ["new", "src/a", "src/gone"]
    assert session.changed() == {"clash": "modified", "src2": "modified"}
    await session.turn("echo 2 >src/a")
    assert b"-1\n+2\n" in workspace.diff()
    assert workspace.apply(only=["src/a", "src2"]) == ["src/a", "src2"]
    assert (session.changed(), workspace.has_unapplied()) == ({"clash": "modified"}, True)
    workspace.undo()
    assert set(session.changed()) == {"clash", "src/a", "src2"}
    before = contents(project)
    for bad in (["sr"], ["src2", "new"], ["../elsewhere"], [""], "src2"):
        with pytest.raises(UsageError):
            workspace.apply(only=bad)
    assert contents(project) == before


async def test_diff_shows_the_deletion_of_a_file_that_was_added_and_applied(project, start):
    session = await start(write(project, {"a": ""}))
    workspace = session.workspace
    await session.turn("echo 1 >new")
    workspace.apply()
    assert (workspace.diff(), workspace.diffstat()) == (b"", [])
    assert [each.path for each in workspace.diffstat(since=workspace.baseline)] == ["new"]
    await session.turn("rm new")
    assert (session.changed(), workspace.diff(since=workspace.baseline)) == ({"new": "deleted"}, b"")
    assert workspace.apply() == ["new"]


async def test_diff_predicts_apply_through_random_turns_parts_and_undos(project, start, tmp_path):
    chance = random.Random(3)
    session = await start(write(project, {"a/a": "", "b": ""}))
    workspace = session.workspace
    steps = ["echo $RANDOM >>{}", "mkdir -p {}", "rm -rf {}", "rm -rf {0}; echo >{0}", "chmod +x {}"]
    for turn in range(10):
        paths = ["/".join(chance.choices("abc", k=chance.randint(1, 2))) for _ in range(8)]
        await session.turn("; ".join(chance.choice(steps).format(path) for path in paths) + "; true")
        patched = shutil.copytree(project, tmp_path / f"patched{turn}")
        git(patched, "init", "-q")
        if patch := workspace.diff():
            git(patched, "apply", stdin=patch)
        assert contents(patched) == await session.download(tmp_path / f"sandbox{turn}")
        named = sorted(session.changed())
        tops = sorted({path[0] for path in named})
        only = chance.sample(tops, chance.randint(0, len(tops)))
        assert workspace.apply(only=only) == [path for path in named if not only or path[0] in only]
        while chance.random() < 0.4:
            with contextlib.suppress(NothingToUndoError):
                assert workspace.undo().spared == []


async def test_markers_go_in_text_conflicts_and_the_others_stay_unapplied(project, start):
    write(project, {"text": LINES, "fine": "0\n", "blob": b"\0", "d/kept": "0\n"})
    session = await start(project)
    await session.turn("rm -r d; for f in text fine blob both d; do echo agent >>$f; done")
    write(project, {"text": LINES + "mine\n", "blob": b"\0mine", "both": "mine\n", "d/kept": "mine\n"})
    before = contents(project)

    applied = session.workspace.apply(markers=True)

    assert (applied, applied.marked) == (["both", "fine", "text"], ["both", "text"])
    assert set(applied.conflicts) == set(session.changed()) == {"blob", "d", "d/kept"}
    marked = "<<<<<<< yours\nmine\n=======\nagent\n>>>>>>> agent\n"
    assert [(project / name).read_text() for name in ("text", "both")] == [LINES + marked, marked]
    assert session.workspace.apply(markers=True) == []
    session.workspace.undo()
    assert contents(project) == before


async def test_with_ignored_delivers_what_matches_but_never_over_the_users_file(project, start):
    session = await start(commit(project, {".gitignore": "out/\n*.log\n"}))
    workspace = session.workspace
    await session.turn("mkdir -p out/deep; echo 1 | tee out/a out/deep/b run.log mine.log work")
    write(project, {"mine.log": "mine\n"})
    with pytest.raises(ConflictError, match=r"mine\.log"):
        workspace.apply(with_ignored=["*.log"])
    with pytest.raises(UsageError, match="absent"):
        workspace.apply(with_ignored=["out", "absent"])
    assert workspace.apply(with_ignored=["out/", "/run.*"]) == ["out/a", "out/deep/b", "run.log", "work"]
    assert [each.path for each in workspace.unapplied_left_behind()] == ["mine.log"]
    await session.turn("echo 2 | tee out/a run.log; echo !run.log >>.gitignore")
    assert workspace.apply(with_ignored=["out"]) == [".gitignore", "out/a", "run.log"]
    workspace.undo()
    workspace.undo()
    assert sorted(os.listdir(project)) == [".git", ".gitignore", "mine.log"]


async def test_with_ignored_delivers_late_files(project, start):
    session = await start(write(project, {"a": "0\n"}))
    await session.turn("echo 1 >a")
    await session.run("echo late | tee a report.xml")
    await session.workspace.discard_late_changes(session.box)
    assert session.workspace.apply() == ["a"]
    assert session.workspace.apply(with_ignored=["*.xml", "a"]) == ["a", "report.xml"]
    assert {path.read_text() for path in project.iterdir()} == {"late\n"}
    assert not session.workspace.has_unapplied()


async def test_private_files_stay_private_when_made_moved_or_copied(project, start):
    mine = {
        "moved": "1\n",
        "edited": LINES,
        "d/rewritten": "2\n",
        "rotated": "3\n",
        "over": "4\n",
        "lock": "",
    }
    write(project, mine | {"public": "5\n", "victim": "6\n"})
    for name in mine:
        (project / name).chmod(0o640)
    session = await start(project)
    await session.turn(
        "(umask 077; echo new >made; echo run >tool; chmod u+x tool); mkdir e; mv moved public e; "
        "mv edited renamed; echo more >>renamed; rm -r d; echo other >e/rewritten; "
        "cp rotated rotated.old; echo next >rotated; mv over victim; rm lock; touch blank"
    )
    session.workspace.apply()
    kept = ("e/moved", "renamed", "e/rewritten", "rotated", "rotated.old", "victim")
    assert {name: permissions(project / name) for name in contents(project)} == {
        "made": 0o600,
        "tool": 0o700,
        "e/public": (usual := permissions(write(project.parent, {"usual": ""}) / "usual")),
        "blank": usual,
    } | dict.fromkeys(kept, 0o640)


async def test_a_copy_of_an_unchanged_private_file_is_private(project, start):
    write(project, {"conf": "1\n", "public": "2\n"})
    (project / "conf").chmod(0o640)
    session = await start(project)
    await session.turn("cp conf conf.bak; cp public public.bak")
    session.workspace.apply()
    assert permissions(project / "conf.bak") == 0o640
    assert permissions(project / "public.bak") == permissions(project / "public")


async def test_a_moved_private_file_stays_private_when_its_deletion_is_applied_first(project, start):
    write(project, {"old/same": "1\n", "old/edited": LINES, "old/again": "2\n"})
    for path in (project / "old").iterdir():
        path.chmod(0o640)
    session = await start(project)
    await session.turn("mv old/same a; mv old/edited b; echo more >>b; mv old/again c")
    session.workspace.apply(only=["old"])
    await session.turn("mv c d")
    session.workspace.apply(only=["a"])
    session.workspace.apply()
    assert {name: permissions(project / name) for name in contents(project)} == dict.fromkeys("abd", 0o640)


async def test_a_file_that_the_sandboxs_git_made_unfit_is_a_conflict_that_spares_the_rest(project, start):
    session = await start(write(commit(project, {"a": "1\n"}), {"a": "mine\n"}))
    await session.turn("git stash -q; echo agent | tee a b c")
    workspace = session.workspace
    assert workspace.apply(only=["b"]) == ["b"]
    applied = workspace.apply(markers=True)
    assert (applied, list(applied.conflicts), (project / "a").read_text()) == (["c"], ["a"], "mine\n")
    assert session.changed() == {"a": "modified"}
