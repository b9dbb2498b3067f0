import os
import random
import shlex
import shutil

import pytest

from harness.errors import UsageError
from harness.workspace import ConflictError
from tests.workspace.projects import LINES, ODD_NAMES, commit, contents, git, write


async def test_git_apply_and_apply_both_give_the_sandboxs_files(project, start, tmp_path):
    files = {"crlf": "a\r\nb\r\n", "blob": bytes(range(256)), "latin": b"caf\xe9", "run": "", "gone/f": "x"}
    commit(project, files | dict.fromkeys([*ODD_NAMES, "to_folder", "to_file/f", "to_link"], "x\n"))
    patched = shutil.copytree(project, tmp_path / "patched")
    session = await start(project)
    await session.turn(
        'for f in *; do [ -f "$f" ] && printf "more\\r\\n" >>"./$f"; done; chmod +x run; touch empty; '
        "rm -r gone to_*; mkdir to_folder; echo 1 >to_folder/f; echo 2 >to_file; ln -s crlf to_link"
    )
    wanted = await session.download(tmp_path / "copy")
    git(patched, "apply", stdin=session.workspace.diff())
    session.workspace.apply()
    assert contents(project) == contents(patched) == wanted
    assert not (project / "gone").exists()
    stats = {
        change.path: change[1:] for change in session.workspace.diffstat(since=session.workspace.baseline)
    }
    assert (stats["blob"], stats["new\nline"]) == (("modified", None, None), ("modified", 1, 0))


async def test_random_turns_apply_to_the_same_files(project, start, tmp_path):
    chance = random.Random(1)
    session = await start(write(project, {"a/a": "", "b": ""}))
    steps = [
        "echo $RANDOM >{}",
        "mkdir -p {}",
        "rm -rf {}",
        "ln -s x {}",
        "chmod +x {}",
        "rm -rf {0}; echo >{0}",
    ]
    for turn in range(6):
        paths = ["/".join(chance.choices("abc", k=chance.randint(1, 3))) for _ in range(12)]
        await session.turn("; ".join(chance.choice(steps).format(shlex.quote(p)) for p in paths) + "; true")
        session.workspace.apply()
        assert contents(project) == await session.download(tmp_path / str(turn))


async def test_both_sides_edits_merge_turn_after_turn(project, start):
    session = await start(write(project, {"a": LINES}))
    workspace = session.workspace
    assert not workspace.has_unapplied()
    first = await session.turn("sed -i 's/^line 1$/agent 1/' a")
    write(project, {"a": LINES.replace("line 20", "user")})
    (project / "a").chmod(0o600)
    assert workspace.has_unapplied()
    assert workspace.apply() == ["a"]
    assert (workspace.has_unapplied(), workspace.apply()) == (False, [])
    await session.turn("sed -i 's/^agent 1$/agent 2/' a")
    assert (workspace.has_unapplied(), workspace.apply(), workspace.apply(first)) == (True, ["a"], [])
    assert (project / "a").read_text() == LINES.replace("line 20", "user").replace("line 1\n", "agent 2\n")
    assert (project / "a").stat().st_mode & 0o777 == 0o600


async def test_every_conflict_is_named_and_nothing_changes(project, start):
    write(
        project,
        dict.fromkeys(["same", "i_delete", "you_delete", "fine"], LINES) | {"blob": b"\0", ".env": "x"},
    )
    session = await start(project)
    await session.turn(
        "for f in same you_delete fine blob .env folder; do echo agent >>$f; done; rm i_delete"
    )
    write(project, {"same": LINES + "user\n", "i_delete": "user", "blob": b"\0user", "folder/mine": ""})
    (project / "you_delete").unlink()
    before, names = contents(project), set(os.listdir(project))
    with pytest.raises(ConflictError, match="'same': both of you changed the same lines") as raised:
        session.workspace.apply()
    assert set(raised.value.conflicts) == {"same", "i_delete", "you_delete", "blob", ".env", "folder"}
    assert (contents(project), set(os.listdir(project))) == (before, names)
    assert session.workspace.has_unapplied()


async def test_nothing_is_written_under_git_or_through_the_agents_link(project, start, tmp_path):
    outside = write(tmp_path / "outside", {"keep": "mine"})
    session = await start(commit(project, {"d/keep": "mine"}))
    await session.turn(
        f"mkdir -p .git/hooks sub/.git .Git {outside}; rm -r d; ln -s {outside} d; "
        "for f in .git/hooks/pre-commit sub/.git/config .Git/config d/planted; do echo x >$f; done"
    )
    assert session.workspace.apply() == ["d", "d/keep"]
    await session.turn("rm d; mkdir d; echo x >d/planted")
    assert session.workspace.apply() == ["d", "d/planted"]
    assert os.listdir(outside) == ["keep"]
    assert not (project / ".git/hooks/pre-commit").exists()


async def test_nothing_is_written_through_the_users_link(project, start, tmp_path):
    outside = write(tmp_path / "outside", {"a": "1"})
    session = await start(write(project, {"d/a": "1"}))
    await session.turn("rm d/a; touch d/b")
    shutil.rmtree(project / "d")
    (project / "d").symlink_to(outside)
    with pytest.raises(ConflictError, match="link"):
        session.workspace.apply()
    assert os.listdir(outside) == ["a"]


async def test_a_fork_from_before_an_apply_does_not_take_it_back(project, start, tmp_path):
    parent = await start(write(project, {"a": "0"}))
    first = await parent.turn("echo 1 >a")
    await parent.turn("touch later")
    parent.workspace.apply()
    fork = parent.workspace.fork(tmp_path / "fork", first)
    assert (fork.has_unapplied(), fork.apply()) == (False, [])


async def test_with_no_source_there_is_a_patch_but_nowhere_to_apply_it(start):
    session = await start(None)
    await session.box.write_file(f"{session.workspace.spec.workdir}/a", b"1\n")
    await session.turn("true")
    assert b"+++ b/a\n" in session.workspace.diff()
    with pytest.raises(UsageError, match=r"Workspace\.diff"):
        session.workspace.apply()
