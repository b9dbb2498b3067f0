import pytest

from harness.workspace import ConflictError
from tests.workspace.commits.sessions import forked, named, partial_clone, reattached
from tests.workspace.projects import LINES, commit, contents, git, write

slow = pytest.mark.slow
MINE = "my edit\n" + LINES
ON_A_BRANCH = "git checkout -qb fix; git add -A; git commit -qm All; git checkout -q -"


@pytest.fixture
def dirty(project):
    commit(project, {"a": LINES, "removed": "1", "clean": "1\n"})
    (project / "removed").unlink()
    return write(project, {"a": MINE, "notes/today": "mine\n"})


@pytest.mark.parametrize(
    "script",
    [
        "git stash -qu",
        ON_A_BRANCH,
        pytest.param(f"mv notes/today .; sed -i 's/my edit/changed/' a; {ON_A_BRANCH}", marks=slow),
    ],
)
async def test_work_of_the_users_that_git_has_put_aside_is_not_reverted(dirty, start, script):
    before = contents(dirty)
    session = await start(dirty)
    await session.turn(script)
    assert (session.workspace.diff(), len(named(session))) == (b"", 1)
    await reattached(session).turn("echo agent >>a; echo 2 >clean")
    session.workspace.apply()
    assert contents(dirty) == before | {"a": ((MINE + "agent\n").encode(), 0), "clean": (b"2\n", 0)}


async def test_after_the_stash_is_popped_all_is_as_before(dirty, start):
    session = await start(dirty)
    await session.turn("git stash -qu")
    fork = await forked(session)
    assert await fork.run("git status -s") == ""
    await fork.turn("git stash pop -q")
    assert (fork.changed(), named(fork)) == ({}, {})
    await fork.turn("rm notes/today")
    assert fork.changed() == {"notes/today": "deleted"}


@slow
async def test_line_endings_that_git_converts_are_no_edit_of_the_users(project, start):
    commit(project, {".gitattributes": "a eol=crlf\n", "a": "1\r\n2\r\n"})
    session = await start(project)
    await session.turn(r"printf '3\r\n' >a; git stash -q; printf '4\r\n' >a")
    session.workspace.apply()
    assert (project / "a").read_bytes() == b"4\r\n"


@slow
async def test_an_edit_that_clashes_with_the_users_stashed_one_is_a_conflict(dirty, start):
    session = await start(dirty)
    await session.turn("git stash -qu; sed -i '1i other' a")
    assert b"-my edit" not in session.workspace.diff()
    with pytest.raises(ConflictError, match=r"'a': your uncommitted version is in a stash"):
        session.workspace.apply()
    assert (dirty / "a").read_text() == MINE


@pytest.fixture
def filtered(project, user_home):
    """A project whose `.bin` files are stored in capitals, and differ between two branches."""
    (user_home / ".gitconfig").write_text('[filter "large"]\nclean = tr a-z A-Z\nsmudge = tr A-Z a-z\n')
    commit(project, {".gitattributes": "*.bin filter=large\n", "a.bin": "one\n"})
    git(project, "checkout", "-qb", "other")
    git(commit(project, {"a.bin": "two\n", "b.bin": "new\n", "c": "1"}, "Other"), "checkout", "-q", "-")
    return project


async def test_a_filters_stored_form_is_never_applied_as_the_file(filtered, start):
    session = await start(filtered)
    await session.turn("rm a.bin; git checkout -q other")
    with pytest.raises(ConflictError, match="stored form") as refusal:
        session.workspace.apply()
    assert list(refusal.value.conflicts) == ["a.bin", "b.bin"]
    await session.turn("git checkout -q -; grep ONE a.bin")
    assert session.changed() == {}


@slow
async def test_a_merge_of_filtered_files_can_be_delivered_as_a_branch(filtered, start):
    for key in ("user.name", "user.email"):
        git(filtered, "config", key, "Ada")
    session = await start(filtered)
    await session.turn("rm a.bin; git merge -q --no-ff -m Merge other")
    assert session.workspace.apply_branch("work").commits == 1
    git(filtered, "checkout", "-q", "work")
    assert [(filtered / name).read_text() for name in ("a.bin", "b.bin")] == ["two\n", "new\n"]


@slow
async def test_a_moved_submodule_is_refused_and_survives(project, start, tmp_path):
    git(commit(project, {"a": "1"}), "submodule", "add", commit(tmp_path / "library", {"l": "1"}), "lib")
    before = contents(commit(project, {}))
    session = await start(project)
    await session.turn("git mv lib moved")
    with pytest.raises(ConflictError, match="moved the repository 'lib'"):
        session.workspace.apply()
    assert (contents(project), named(session)) == (before, {})
    script = "git status -s; git -C moved log --format=%H; test ! -e lib/.git"
    assert await (await forked(session)).run(script) == await session.run(script)


@slow
@pytest.mark.parametrize("without", ["tree:0", "blob:none"])
async def test_a_version_that_a_partial_clone_lacks_is_never_applied(project, start, tmp_path, without):
    session = await start(partial_clone(tmp_path, project, without))
    await session.turn("git checkout -q HEAD~")
    with pytest.raises(ConflictError, match="has not fetched"):
        session.workspace.apply()
