import os
import shutil
import stat
import time

import pytest

from harness.workspace import NothingToUndoError, WorkspaceError, undo_apply
from tests.workspace.projects import LINES, ODD_NAMES, commit, contents, write


def everything(folder):
    """The files, and the permissions of each file and folder."""
    modes = {str(path.relative_to(folder)): path.lstat().st_mode for path in folder.rglob("*")}
    return contents(folder), modes


async def test_undo_restores_content_permissions_links_and_folders(project, start):
    names = ["to_folder", "to_file/f", "to_link", "private/key.txt", "run", "blob", *ODD_NAMES]
    write(project, dict.fromkeys(names, b"\0x\n"))
    for empty in ("empty", "to_file/empty/too"):
        (project / empty).mkdir(parents=True)
    (project / "link").symlink_to("run")
    (project / "dangling").symlink_to("nowhere")
    for name, mode in {"private": 0o700, "private/key.txt": 0o400, "run": 0o744, "to_link": 0o640}.items():
        (project / name).chmod(mode)
    before = everything(project)
    session = await start(project)
    await session.turn(
        'rm -r to_* private link; for f in *; do [ -f "$f" ] && echo more >>"./$f"; done; chmod -x run; '
        "mkdir -p to_folder deep/er; touch to_folder/f to_file link empty/new deep/er/new; "
        "ln -s run to_link; ln -sf elsewhere dangling"
    )
    workspace, patch = session.workspace, session.workspace.diff()
    applied = workspace.apply()
    after = everything(project)

    undone = workspace.undo()

    assert (undone.restored, undone.spared) == (applied, [])
    assert everything(project) == before
    assert (workspace.has_unapplied(), workspace.diff()) == (True, patch)
    assert (workspace.apply(), everything(project)) == (applied, after)


async def test_undo_goes_back_one_apply_at_a_time_with_no_workspace_and_loses_nothing(project, start):
    session = await start(write(project, {"sub/a": "0\n"}))
    for number in (1, 2):
        await session.turn(f"echo {number} >sub/a")
        session.workspace.apply()
    session.workspace.remove()
    for number in (1, 0):
        [kept] = undo_apply(project / "sub").replaced
        assert (project / "sub/a").read_text() == f"{number}\n"
        assert (kept / "sub/a").read_text() == f"{number + 1}\n"
    with pytest.raises(NothingToUndoError, match="30 days"):
        undo_apply(project)


async def test_undo_spares_later_edits(project, start):
    session = await start(write(project, dict.fromkeys(["apart", "clash", "deleted", "remade"], LINES)))
    await session.turn("for f in apart clash deleted added; do echo agent >>$f; done; rm remade")
    session.workspace.apply()
    mine = {"clash": LINES + "mine\n", "added": "agent\nmine\n", "remade": "mine\n"}
    write(project, mine | {"apart": f"mine\n{LINES}agent\n"})
    (project / "apart").chmod(0o600)
    (project / "deleted").unlink()

    undone = session.workspace.undo()

    assert {path.name: path.read_text() for path in project.iterdir()} == mine | {"apart": "mine\n" + LINES}
    assert stat.S_IMODE((project / "apart").stat().st_mode) == 0o600
    saved = {path: copy and copy.read_text() for path, copy in undone.spared}
    assert saved == {"added": None, "clash": LINES, "deleted": LINES, "remade": LINES}
    assert len(session.workspace.diffstat()) == 5


async def test_a_backup_does_not_follow_the_files_other_name(project, start, tmp_path):
    (tmp_path / "twin").hardlink_to(write(project, {"a": "mine"}) / "a")
    session = await start(project)
    await session.turn("echo agent >a")
    session.workspace.apply()
    (tmp_path / "twin").write_text("changed in place")
    session.workspace.undo()
    assert (project / "a").read_text() == "mine"


async def test_undo_writes_through_no_link(project, start, tmp_path):
    session = await start(write(project, {"d/old": "mine"}))
    await session.turn("mv d/old d/new")
    session.workspace.apply()
    (project / "d").rename(tmp_path / "outside")
    (project / "d").symlink_to(tmp_path / "outside")
    assert [each.path for each in session.workspace.undo().spared] == ["d/old"]
    assert os.listdir(tmp_path / "outside") == ["new"]


async def test_each_folder_and_each_workspace_has_its_own_undo(project, start, tmp_path):
    other = shutil.copytree(write(project, {"a": "0\n", "b": "0\n"}), tmp_path / "other")
    first, second = await start(project), await start(project)
    await first.turn("echo 1 >a")
    await second.turn("echo 2 >b")
    first.workspace.apply()
    second.workspace.apply()
    first.workspace.apply(into=other)
    assert undo_apply(project).restored == ["b"]
    assert (first.workspace.undo().folder, first.workspace.has_unapplied()) == (str(other), False)
    assert (first.workspace.undo().folder, first.workspace.has_unapplied()) == (str(project), True)
    assert contents(project) == contents(other)


async def test_backups_are_private_and_last_thirty_days(project, start, create, farhand_home, monkeypatch):
    def pass_days(days, now=time.time()):  # noqa: B008
        monkeypatch.setattr(time, "time", lambda: now + days * 24 * 3600)
        create(project)

    session = await start(write(project, {"a": "only mine\n"}))
    await session.turn("rm a")
    session.workspace.apply()
    [backup] = (farhand_home / "backups").iterdir()
    assert stat.S_IMODE(backup.stat().st_mode) == 0o700
    pass_days(29.5)
    assert (backup / "before/a").read_text() == "only mine\n"
    pass_days(30.5)
    assert not backup.exists()
    with pytest.raises(NothingToUndoError):
        session.workspace.undo()
    assert not session.workspace.has_unapplied()
    session.workspace.remove()
    pass_days(31)
    assert os.listdir(farhand_home / "receipts") == []


async def test_with_no_room_for_a_backup_nothing_is_applied(project, start, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    session = await start(write(project, {"a": "mine"}))
    await session.turn("rm a")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(WorkspaceError, match="Nothing was applied"):
        session.workspace.apply()
    assert os.listdir(project) == ["a"]


async def test_apply_names_what_only_undo_can_bring_back(project, start):
    commit(project, {"top": "", "sub/clean": "1\n", "sub/edited": "1\n"})
    session = await start(write(project, {"sub/edited": "2\n", "sub/untracked": "1\n"}) / "sub")
    await session.turn("echo 3 | tee clean edited new; rm untracked")
    assert session.workspace.apply().uncommitted == ["edited", "untracked"]
