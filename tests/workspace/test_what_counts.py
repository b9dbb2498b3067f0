"""Which files of a sandbox are work, which are stored beside it, and which are only named."""

import os
import shutil
from types import SimpleNamespace

import pytest

from harness.workspace import Workspace
from harness.workspace.select import rules, selection
from harness.workspace.sync import scanner
from tests.workspace.projects import LINES, Session, commit, contents, write

IGNORES = {".gitignore": "lib/\nbuild/\n*.log\n.env*\n"}


def left(session):
    return dict(session.workspace.left_behind())


async def moved_to_new_sandbox(session, tmp_path):
    workdir = session.workspace.spec.workdir + "-again"
    fork = Session(session.box, session.workspace.fork(tmp_path / "fork", workdir=workdir))
    await fork.workspace.restore(fork.box)
    return fork


@pytest.mark.parametrize(
    ("turns", "destination"),
    [
        (["mkdir -p src/lib; mv util.py src/lib"], "src/lib/util.py"),
        (["mkdir lib; mv util.py lib; echo rewritten > lib/util.py"], "lib/util.py"),
        (["mkdir lib; mv util.py lib/new.py; echo more >> lib/new.py"], "lib/new.py"),
        (["mkdir lib; cp util.py lib/copy.py", "rm util.py"], "lib/copy.py"),
        (["mkdir lib; touch lib/other", "true", "mv util.py lib"], "lib/util.py"),
        (["mkdir node_modules; touch node_modules/other", "mv util.py node_modules/u"], "node_modules/u"),
        (["mkdir d; mv util.py d", "mv d __pycache__"], "__pycache__/util.py"),
        (["mv util.py util.log", "mv util.log .env.old"], ".env.old"),
    ],
)
async def test_a_file_that_moves_to_where_git_ignores_it_is_still_work(project, start, turns, destination):
    session = await start(write(commit(project, IGNORES), {"util.py": LINES}))
    for script in turns:
        await session.turn(script)
    assert session.changed() == {"util.py": "deleted", destination: "added"}
    reopened = Session(session.box, Workspace(session.workspace.folder))
    await reopened.turn(f"echo last >> {destination}")
    reopened.workspace.apply()
    assert (project / destination).read_text().endswith("last\n")


async def test_a_deletion_does_not_make_work_of_unrelated_output(project, start):
    session = await start(commit(project, {**IGNORES, "old.py": LINES, "a.js": LINES[::-1]}))
    await session.turn("rm old.py; mv a.js b.js; mkdir build; cp b.js build; seq 500 > build/out")
    assert session.changed() == {"old.py": "deleted", "a.js": "deleted", "b.js": "added"}


async def test_tracked_and_included_files_follow_their_folder_or_their_new_name(project, start):
    write(commit(project, {"test/want.log": "want\n", "test/empty.log": ""}), {**IGNORES, ".env": "KEY=1\n"})
    session = await start(project, include=[".env*"])
    await session.turn("mv test tests; mv .env .env.local")
    session.workspace.apply()
    assert set(contents(project)) == {".gitignore", ".env.local", "tests/want.log", "tests/empty.log"}


async def test_a_file_that_was_checkpointed_stays_when_it_is_ignored_later(project, start):
    session = await start(commit(project, {"a": ""}))
    await session.turn("echo mine > local.cfg")
    session.workspace.apply()
    session = Session(session.box, Workspace(session.workspace.folder))
    await session.turn("echo local.cfg > .gitignore")
    assert session.workspace.apply() == [".gitignore"]
    assert (project / "local.cfg").read_text() == "mine\n"


async def test_new_files_in_a_tracked_fixture_or_under_an_include_pattern_are_work(project, start):
    commit(project, {"fixture/node_modules/m/index.js": "", ".gitignore": "data/\n*.csv\n"})
    session = await start(project, include=["*.csv", "data/"])
    await session.turn(
        "mkdir data node_modules; touch fixture/node_modules/m/new.js new.csv data/d data/.env node_modules/x"
    )
    assert set(session.changed()) == {"fixture/node_modules/m/new.js", "new.csv", "data/d"}
    assert left(session) == {"data/.env": "secret", "node_modules/": "dependencies"}


async def test_what_is_not_work_is_named_and_what_is_stored_reaches_a_new_sandbox(project, start, tmp_path):
    session = await start(write(commit(project, {**IGNORES, "src/a": ""}), {"kept/.env": "", "old.log": ""}))
    await session.turn(
        "mkdir -p build empty/inner env/bin __pycache__; rm src/a; echo hush > .env; echo 1 > run.log; "
        "touch build/{1..11} env/pyvenv.cfg env/bin/python __pycache__/a.pyc; (umask 077; touch own own.log)"
    )
    named = {
        ".env": "secret",
        "__pycache__/": "cache",
        "build/": "ignored",
        "empty/inner/": "empty folder",
        "env/": "dependencies",
        "own.log": "ignored",
        "run.log": "ignored",
    }
    assert left(session) == named
    assert await session.turn("true") == await session.turn("true")
    assert left(session) == named
    objects = Workspace(session.workspace.folder)._repository.git(
        "cat-file", "--batch", "--batch-all-objects"
    )
    assert b"hush" not in objects

    fork = await moved_to_new_sandbox(session, tmp_path)
    listed = await fork.run("cat run.log; ls build | wc -l; ls empty; stat -c %a own own.log run.log")
    assert listed.split() == ["1", "11", "inner", "600", "600", "644"]
    await fork.run("test build/1 -ot own")
    await fork.turn("true")
    assert set(left(fork)) == {"build/", "empty/inner/", "own.log", "run.log"}


async def test_the_smallest_ignored_files_are_stored_first(project, start, monkeypatch):
    monkeypatch.setattr(selection, "MAX_IGNORED_BYTES", 1000)
    session = await start(commit(project, IGNORES))
    await session.turn("truncate -s 900 b.log; truncate -s 200 a.log; truncate -s 300 c.log")
    assert left(session) == {"a.log": "ignored", "b.log": "over budget", "c.log": "ignored"}
    await session.turn("rm a.log c.log")
    assert left(session) == {"b.log": "ignored"}


async def test_a_bulky_ignored_folder_is_named_and_a_move_into_it_is_seen(project, start, monkeypatch):
    monkeypatch.setattr(scanner, "MAX_WATCHED_IN_IGNORED_FOLDER", 20)
    session = await start(commit(project, {**IGNORES, "a": LINES}))
    await session.turn("mkdir build; touch build/{1..30}")
    await session.turn("true")
    assert left(session) == {"build/": "over budget"}
    await session.turn("mv a build")
    assert session.changed() == {"a": "deleted", "build/a": "added"}


async def test_past_the_size_limit_the_rest_is_saved(project, start):
    session = await start(write(project, {"a": "1"}))
    await session.turn("for n in {0..9}; do truncate -s 900M big$n; done; echo 2 > a")
    assert session.changed() == {"a": "modified"}
    assert left(session) == {f"big{n}": "too large" for n in range(10)}
    await session.turn("rm big*; touch b")
    assert (set(session.changed()), left(session)) == ({"a", "b"}, {})


async def test_past_the_limit_on_files_the_most_crowded_folder_is_left(project, start, monkeypatch):
    session = await start(write(project, {"a": "1"}))
    monkeypatch.setattr(rules, "MAX_FILES", 10)
    await session.turn("mkdir many few; touch many/{1..20} few/one; echo 2 > a")
    assert (set(session.changed()), left(session)) == ({"a", "few/one"}, {"many/": "too large"})


async def test_with_little_room_on_the_host_small_changes_are_saved(project, start, monkeypatch):
    session = await start(write(project, {"a": "1", "big": "old"}))
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=9 << 20))
        await session.turn("truncate -s 2M big; echo 2 > a")
    assert (session.changed(), left(session)) == ({"a": "modified"}, {"big": "no room"})
    await session.turn("true")
    assert (set(session.changed()), left(session)) == ({"a", "big"}, {})


async def test_late_changes_are_stored_apart_and_never_become_work(project, start):
    session = await start(commit(project, {**IGNORES, "a": "1\n", "b": "1\n"}))
    await session.turn("echo 2 > a")
    patch = session.workspace.diff()
    await session.run("echo 3 > a; rm b; mkdir out __pycache__; echo r > report.xml; touch x.log hidden.py")
    await session.workspace.discard_late_changes(session.box, unwanted=["hidden.py"])
    assert await session.run("cat a b; ls *.*") == "2\n1\nx.log\n"
    await session.turn("true")
    assert session.workspace.diff() == patch
    assert left(session) == {"a": "late", "report.xml": "late", "x.log": "late"}
    repository = session.workspace._repository
    late = repository.details(session.workspace.latest).late
    assert repository.git("show", f"{late}:a", f"{late}:report.xml") == b"3\nr\n"


async def test_what_a_check_cleans_away_comes_back_and_its_folders_go(project, start):
    (commit(project, {**IGNORES, "src/a": "1\n"}) / "mine").mkdir()
    session = await start(project)
    await session.turn("mkdir lib hollow filled; echo only >lib/util.py")
    before = await session.run(listed := "find . -name .git -prune -o -print | sort")
    await session.run("rm -r lib hollow src/a; mkdir -p out/x new/empty; touch {out/x,filled,mine,src}/r")
    await session.workspace.discard_late_changes(session.box)
    assert await session.run(listed) == before
    await session.turn("true")
    assert session.workspace.apply(with_ignored=["lib"]) == ["lib/util.py"]
    assert (project / "lib/util.py").read_text() == "only\n"


async def test_a_late_file_never_replaces_what_the_agent_did_after_it(project, start):
    session = await start(commit(project, {**IGNORES, "edited": "1\n", "deleted": "1\n", "spared": "1\n"}))
    await session.run("mkdir out; echo check | tee edited deleted spared x.log out/{1..11}")
    await session.workspace.discard_late_changes(session.box)
    await session.turn("mkdir out; rm deleted; echo the agent | tee edited x.log out/1")
    assert [each.path for each in session.workspace.left_behind() if each.reason == "late"] == [
        "out/",
        "spared",
    ]
    session.workspace.apply(with_ignored=["*"])
    assert {(project / name).read_text() for name in ("edited", "x.log", "out/1")} == {"the agent\n"}
    assert {(project / name).read_text() for name in ("spared", "out/2")} == {"check\n"}
    assert not (project / "deleted").exists()


async def test_an_empty_file_that_is_renamed_into_an_ignored_folder_moves(project, start):
    session = await start(write(project, {**IGNORES, "marker": "", "gone": ""}))
    await session.turn("mkdir lib; mv marker lib/renamed; rm gone; touch lib/other")
    assert session.changed() == {"marker": "deleted", "gone": "deleted", "lib/renamed": "added"}


async def test_a_file_that_comes_out_of_a_stash_and_is_moved_in_one_turn_moves(project, start):
    session = await start(write(commit(project, IGNORES), {"util.py": "only\n", "key.txt": LINES}))
    await session.turn("git stash -qu")
    await session.turn("git stash pop -q; mkdir lib; mv util.py lib; mv key.txt .env")
    session.workspace.apply()
    assert set(contents(project)) == {".gitignore", ".env", "lib/util.py"}


async def test_the_images_own_ignored_files_are_not_the_agents(create, box):
    session = Session(box, create(None))
    workdir = session.workspace.spec.workdir
    await box.run(
        f"mkdir -p {workdir}/{{build,empty}}; cd {workdir}; echo build > .gitignore; touch build/old"
    )
    await session.workspace.copy_in(box)
    await session.turn("touch build/new")
    assert (session.changed(), left(session)) == ({}, {"build/new": "ignored"})


async def test_in_a_folder_of_the_users_own_nothing_is_left_behind(project, create, new_box):
    session = Session(await new_box(engine="host"), create(None, workdir=os.fspath(commit(project, IGNORES))))
    await session.workspace.copy_in(session.box)
    await session.turn("touch a.log b")
    assert (session.changed(), left(session)) == ({"b": "added"}, {})
