"""A sandbox's `.git` is untrusted: it runs nothing on the host, and what is bad in it costs only itself."""

import pytest

from harness.workspace.commits import quarantine
from tests.workspace.commits.sessions import forked, left_behind, named, stored_bytes
from tests.workspace.projects import commit, git

slow = pytest.mark.slow
BEGIN = r"""set -e
git checkout -qb good; echo 2 >a; git commit -qam Good; echo 3 >a
path() { echo .git/objects/${1:0:2}/${1:2}; }
blob() { echo "$1" | git hash-object -w --stdin; }
tree() { python3 -c 'import sys; m, n, i = sys.argv[1:]
sys.stdout.buffer.write(f"{m} {n}\0".encode() + bytes.fromhex(i))' "$@" |
    git hash-object -t tree -w --literally --stdin; }
branch() { git commit-tree -p HEAD -m "$1" "$2" >".git/refs/heads/$1"; }
holding() { branch $1 $(tree 100644 file $2); }
overwrite() { rm -f $(path $1); mkdir -p .git/objects/${1:0:2}; cat >$(path $1); }
deflate() { python3 -c "import sys, zlib; sys.stdout.buffer.write(zlib.compress($1, 1))"; }
"""


@pytest.fixture
async def session(project, start):
    commit(project, {"a": "1\n"})
    for key in ("user.name", "user.email"):
        git(project, "config", key, "Ada")
    return await start(project)


async def assert_only_the_good_is_kept(session, project, bad):
    assert session.changed() == {"a": "modified"}
    assert named(session) == {"good": ["Good"]}
    assert left_behind(session) == {f".git/{name}" for name in bad}
    fork = await forked(session)
    assert await fork.run("git fsck --strict --no-dangling 2>&1 && git log --format=%s") == "Good\nFirst\n"
    assert [ref.name for ref in session.workspace.apply_branch("work").refs] == ["work"]
    git(project, "fsck", "--strict")


async def test_settings_hooks_alternates_and_grafts_are_never_used(session, project, tmp_path):
    canary, private = tmp_path / "ran", commit(tmp_path / "private", {"key": "PRIVATE"})
    await session.turn(f"""{BEGIN}
        git replace HEAD HEAD~ 2>/dev/null || git rev-parse HEAD~ >.git/refs/replace/$(git rev-parse HEAD)
        git rev-parse HEAD >.git/info/grafts
        mkdir -p .git/hooks; echo '* filter=x diff=x merge=x' >.git/info/attributes
        for hook in reference-transaction post-index-change post-checkout fsmonitor; do
            printf '#!/bin/sh\\ntouch {canary}' >.git/hooks/$hook; chmod +x .git/hooks/$hook; done
        for key in core.fsmonitor core.pager core.sshCommand core.alternateRefsCommand filter.x.clean \\
            filter.x.smudge diff.x.textconv uploadpack.packObjectsHook; do
            git config $key 'touch {canary}'; done
        printf '[core]\\nworktree = {private}\\n[include]\\npath = {private}/.git/config\\n' >>.git/config
        echo {private}/.git/objects >.git/objects/info/alternates
        echo {git(private, "rev-parse", "HEAD").strip()} >.git/refs/heads/borrowed""")
    good = (await session.run("cat .git/refs/heads/good")).strip()
    await assert_only_the_good_is_kept(session, project, ["refs/heads/borrowed", f"refs/replace/{good}"])
    assert not canary.exists()


@slow
async def test_damaged_lying_and_dangerous_objects_are_refused(session, project):
    await session.turn(rf"""{BEGIN}
        id=$(blob corrupt); holding corrupt $id; echo rubbish | overwrite $id
        id=$(blob cut); holding cut $id; deflate 'b"blob 4000\0cut"' | overwrite $id
        id=$(blob long); holding long $id; deflate 'b"blob 1\0" + bytes(99999)' | overwrite $id
        id=$(blob lie); holding lie $id; deflate 'b"blob 5\0other"' | overwrite $id
        id=$(blob gone); holding gone $id; rm -f $(path $id)
        id=$(blob link); holding link $id; ln -sf /etc/passwd $(path $id)
        for name in .git .GIT git~1 .. a/b; do
            branch tree-$((++n)) $(tree 40000 $name $(tree 100644 config $(blob x))); done
        branch modules $(tree 120000 .gitmodules $(blob /etc))
        branch garbled $(echo rubbish | git hash-object -t tree -w --literally --stdin)
        id=$(printf 'a%.0s' {{1..40}}); echo $id >.git/refs/heads/loop
        deflate "b'tag 48\0object $id\n'" | overwrite $id
        echo rubbish | tee .git/objects/pack/pack-1.pack >.git/objects/pack/pack-1.idx""")
    names = ["corrupt", "cut", "long", "lie", "gone", "link", "modules", "garbled", "loop"]
    names += [f"tree-{number}" for number in range(1, 6)]
    await assert_only_the_good_is_kept(session, project, [f"refs/heads/{name}" for name in names])


@slow
async def test_huge_objects_and_bombs_are_refused(session, project, monkeypatch):
    monkeypatch.setattr(quarantine, "MAX_BYTES", 1 << 20)
    before = stored_bytes(session)
    await session.turn(rf"""{BEGIN}
        holding huge $(head -c 3000000 /dev/urandom | git hash-object -w --stdin)
        id=$(blob bomb); holding bomb $id; deflate 'b"blob 99999999999\0" + bytes(1 << 26)' | overwrite $id
        id=$(blob leaf); mode='100644 blob'
        for level in {{1..12}}; do
            id=$(for n in {{0..9}}; do printf "$mode $id\t$n\n"; done | git mktree); mode='040000 tree'; done
        branch trees $id""")
    assert stored_bytes(session) - before < 100_000
    await assert_only_the_good_is_kept(
        session, project, ["refs/heads/huge", "refs/heads/bomb", "refs/heads/trees"]
    )


async def test_malformed_refs_and_links_are_refused(session, project):
    await session.turn(rf"""{BEGIN}
        id=$(git commit-tree -p HEAD -m Other HEAD^{{tree}})
        for name in ../../../x heads/a..b heads/--upload-pack=x $'heads/\e[2J'; do
            echo "$id refs/$name" >>.git/packed-refs; done
        echo 'ref: ../../config' >.git/refs/heads/symbolic; echo --all >.git/refs/heads/value
        ln -s /etc/passwd .git/refs/heads/link; ln -s /etc .git/refs/heads/folder; mkfifo .git/MERGE_HEAD
        ln -sf /etc/passwd .git/index""")
    names = ["a..b", "--upload-pack=x", "\x1b[2J", "symbolic", "value", "link", "folder"]
    bad = ["index", "refs/../../../x", *(f"refs/heads/{name}" for name in names)]
    await assert_only_the_good_is_kept(session, project, bad)


@slow
async def test_escape_sequences_stay_text(session, project):
    await session.turn(
        r"""git checkout -qb $'a\u202e\u009bb'; git commit -q --allow-empty -m $'\e]0;x\a\e[2JHi'"""
    )
    assert list(named(session).values()) == [["␛]0;x␇␛[2JHi"]]
    session.workspace.apply_branch("work")
    assert git(project, "log", "-1", "--format=%s", "work") == "?]0;x??[2JHi\n"


@pytest.mark.parametrize(
    "script",
    [
        "echo 'gitdir: /etc' >.git",
        pytest.param("ln -s /etc .git", marks=slow),
        pytest.param("ln -s nowhere .git", marks=slow),
        pytest.param("ln -s .git .git", marks=slow),
        pytest.param("mkdir .git; echo /etc >.git/commondir", marks=slow),
        pytest.param("mkdir .git", marks=slow),
    ],
)
async def test_commits_outlast_a_git_folder_that_is_replaced(session, project, script):
    await session.turn(BEGIN)
    await session.turn(f"rm -rf .git; {script}")
    await assert_only_the_good_is_kept(session, project, [""])


@slow
async def test_a_ref_that_goes_bad_keeps_its_last_commit_until_it_is_mended(session):
    await session.turn(BEGIN)
    await session.turn(
        "git commit -qam Better; id=$(git rev-parse HEAD:a); mv .git/objects/${id:0:2}/${id:2} .git/aside"
    )
    assert (named(session), left_behind(session)) == (
        {"good": ["Good"]},
        {".git/index", ".git/refs/heads/good"},
    )
    await session.turn("git hash-object -w a")
    assert (named(session), left_behind(session)) == ({"good": ["Better", "Good"]}, set())
