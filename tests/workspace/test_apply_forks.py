"""What one of a family has applied is the merge base for the others."""

import secrets

import pytest

from harness.workspace import ConflictError
from tests.workspace.projects import LINES, Session, write


@pytest.fixture
async def parent(project, start):
    session = await start(write(project, {"a": "0\n", "b": LINES}))
    await session.turn("echo 1 >a; echo 1 >new")
    return session


@pytest.fixture
def fork(tmp_path):
    async def of(session):
        name = secrets.token_hex(6)
        workspace = session.workspace.fork(tmp_path / name, workdir=f"/work/{name}")
        await workspace.restore(session.box)
        return Session(session.box, workspace)

    return of


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)])
async def test_relatives_merge_in_any_order_even_once_removed(project, parent, fork, order):
    family = [parent, await fork(parent), await fork(parent)]
    await parent.turn("echo parent >>b")
    await family[1].turn("echo 2 >a")
    await family[2].turn("echo 2 >new")
    for number in order:
        named = sorted(family[number].changed())
        assert family[number].workspace.apply() == named
        family[number].workspace.remove()
    found = {path.name: path.read_text() for path in project.iterdir()}
    assert found == {"a": "2\n", "new": "2\n", "b": LINES + "parent\n"}


async def test_relatives_that_change_the_same_line_do_conflict(parent, fork):
    child = await fork(parent)
    await parent.turn("echo 2 >a")
    await child.turn("echo 3 >a")
    parent.workspace.apply()
    with pytest.raises(ConflictError) as raised:
        child.workspace.apply()
    assert list(raised.value.conflicts) == ["a"]


async def test_what_a_relative_undid_is_unapplied_for_all(project, parent, fork):
    await parent.turn("sed -i 's/^line 1$/parent/' b")
    parent.workspace.apply()
    child = await fork(parent)
    await child.turn("echo child >>b; touch own")
    assert child.workspace.apply() == ["b", "own"]
    parent.workspace.undo()
    assert (project / "b").read_text() == LINES + "child\n"
    assert set(parent.changed()) == set(child.changed()) == {"a", "b", "new"}
    child.workspace.apply()
    assert (project / "b").read_text() == LINES.replace("line 1\n", "parent\n") + "child\n"
    assert not parent.workspace.has_unapplied()


async def test_a_fork_knows_the_part_that_its_parent_applied(parent, fork):
    child = await fork(await fork(parent))
    parent.workspace.apply(only=["a"])
    await child.turn("echo 2 >a")
    assert child.changed() == {"a": "modified", "new": "added"}
    assert child.workspace.apply() == ["a", "new"]


async def test_with_no_source_each_folder_gets_all_that_it_lacks(start, fork, tmp_path):
    parent = await start(None)
    await parent.box.write_file(f"{parent.workspace.spec.workdir}/a", b"1\n")
    await parent.turn("true")
    child = await fork(parent)
    one, other = (write(tmp_path / name, {"mine": ""}) for name in ("one", "other"))
    assert parent.workspace.apply(into=one) == child.workspace.apply(into=other) == ["a"]
    assert not parent.workspace.has_unapplied()


async def test_what_an_earlier_release_noted_as_applied_stays_applied(project, parent, fork):
    folder = parent.workspace.folder
    (folder / "family").unlink()
    (folder / "applied").write_text(parent.workspace.latest)
    write(project, {"a": "1\n"})  # The user has deleted "new" since.
    assert not parent.workspace.has_unapplied()
    await parent.turn("echo 2 >a")
    child = await fork(parent)
    assert parent.workspace.apply() == ["a"]
    assert not child.workspace.has_unapplied()
    parent.workspace.undo()
    assert parent.changed() == child.changed() == {"a": "modified"}
