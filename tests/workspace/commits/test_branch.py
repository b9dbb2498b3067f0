import os
import shutil
import subprocess

import pytest

from harness.errors import UsageError
from harness.workspace import WorkspaceError
from tests.workspace.commits.sessions import forked, start_in_image
from tests.workspace.projects import LINES, ODD_NAMES, commit, contents, git, write

slow = pytest.mark.slow
TRAILER = "Farhand <agent@farhand.invalid>"


@pytest.fixture(autouse=True)
def identity(user_home):
    (user_home / ".gitconfig").write_text("[user]\nname = Ada\nemail = ada@example.invalid\n")


def subjects(project, revisions):
    return git(project, "log", "--topo-order", "--format=%s", revisions).splitlines()


def changed(project, revisions):
    return git(project, "diff", "--name-only", "--no-renames", revisions).split()


def own_things(project):
    return contents(project), (project / ".git/index").read_bytes(), git(project, "for-each-ref")


@pytest.mark.parametrize(
    "kind",
    [
        "plain",
        *(
            pytest.param(each, marks=slow)
            for each in ("sha256", "worktree", "shallow", "partial", "image", "fork")
        ),
    ],
)
async def test_the_line_of_work_and_the_uncommitted_changes_become_a_branch(
    box, create, project, start, tmp_path, kind
):
    origin = tmp_path / "origin"
    git(tmp_path, "init", "-qb", "main", *(["--object-format=sha256"] if kind == "sha256" else []), origin)
    commit(commit(origin, {"a": "0\n"}, "Zero"), {"a": LINES, "b": LINES})
    if kind == "worktree":
        git(origin, "worktree", "add", "-qb", "side", project)
    else:
        git(origin, "config", "uploadpack.allowFilter", "true")
        options = {"shallow": ["--depth=1"], "partial": ["--filter=tree:0"]}.get(kind, [])
        git(tmp_path, "clone", "-q", *options, f"file://{origin}", project)
    write(project, {"b": "mine\n" + LINES, "notes": "mine"})
    session = await (start_in_image(box, create, project) if kind == "image" else start(project))
    await session.turn("""git checkout -qb fix; sed -i 's/line 1$/fixed/' a; git commit -qm Fix a
        git checkout -q -; echo more >>a; echo agent >>b; echo new >c""")
    session = await forked(session) if kind == "fork" else session
    began = git(project, "rev-parse", "HEAD").strip()
    git(write(project, {"later": ""}), "add", "later")
    git(project, "commit", "-qm", "Later")
    files = contents(project)
    assert session.workspace.has_unapplied()
    result = session.workspace.apply_branch("work")
    assert (result.commits, [(ref.name, ref.source) for ref in result.refs]) == (2, [("work", "fix")])
    assert subjects(project, f"{began}..work") == ["Add the agent's uncommitted changes", "Fix"]
    assert changed(project, f"{began}..work") == ["a", "b", "c"]
    assert git(project, "show", "work:a") == LINES.replace("line 1\n", "fixed\n") + "more\n"
    assert git(project, "show", "work:b") == LINES + "agent\n"
    people = git(project, "log", "--format=%an %ce %(trailers:key=Co-authored-by,valueonly)", "HEAD..work")
    assert people == f"Ada ada@example.invalid {TRAILER}\n\n" * 2
    git(project, "fsck", "--strict")
    assert contents(project) == files
    assert not session.workspace.has_unapplied()
    await session.turn("git add c; git commit -qm Again")
    assert [ref.commits[0].subject for ref in session.workspace.unapplied_commits()] == ["Again"]


async def test_merges_branches_tags_and_stashes_are_all_delivered(project, start, tmp_path):
    git(commit(project, {"a": "1\n"}), "checkout", "-qb", "theirs")
    git(commit(project, {"t": ""}, "Theirs"), "checkout", "-q", "-")
    git(project, "branch", "w-try-x")
    for hook in ("reference-transaction", "post-index-change", "pre-commit", "post-commit"):
        write(project, {f".git/hooks/{hook}": f"#!/bin/sh\ntouch {tmp_path}/ran\n"})
        (project / ".git/hooks" / hook).chmod(0o755)
    session = await start(write(project, {"notes": "mine"}))
    await session.turn("""set -e; new() { echo $1 >$1; git add $1; git commit -qm $1; }
        git checkout -qb try/x; new X; git checkout -q -; git checkout -qb side; new S; git checkout -q -
        new M; git merge -q --no-edit -m Merge side; git cherry-pick theirs; git tag -am Release v1.0
        git tag first HEAD~3; echo stashed >a; touch also; git stash -qu""")
    files, index, refs = own_things(project)
    result = session.workspace.apply_branch("w")
    assert not (tmp_path / "ran").exists()
    assert own_things(project)[:2] == (files, index)
    assert set(refs.splitlines()) < set(own_things(project)[2].splitlines())
    assert {(ref.name, ref.kind) for ref in result.refs} == {
        ("w", "branch"),
        ("w-try-x-2", "branch"),
        ("w-stash-0", "branch"),
        ("w-v1.0", "tag"),
        ("w-first", "tag"),
    }
    assert subjects(project, "HEAD..w") == ["Theirs", "Merge", "S", "M"]
    assert git(project, "log", "-2", "--format=%an %cn", "w") == "Test Ada\nAda Ada\n"
    assert git(project, "describe", "w") == "w-v1.0\n"
    assert changed(project, "w..w-stash-0") == ["a", "also"]
    assert result.commits == 6
    assert not session.workspace.has_unapplied()
    git(project, "fsck", "--strict")


@pytest.mark.parametrize(
    ("script", "file"),
    [
        ("git add -f .env; git commit -qm Oops; git rm -q --cached .env; git commit -qm Undo", ".env"),
        ("cp notes other; git add other; git commit -qm Oops", "notes"),
        ("git commit -qam Oops", "a"),
        pytest.param(
            "(echo Keys:; cat .env) >README; git add README; git commit -qm Oops", ".env", marks=slow
        ),
        pytest.param('git commit -q --allow-empty -m "Use $(cat .env)"', ".env", marks=slow),
        pytest.param(
            "mv notes moved; echo more >>moved; git add moved; git commit -qm Oops", "notes", marks=slow
        ),
        pytest.param(
            "git checkout -qb b; git add notes; git commit -qm Oops; git checkout -q -", "notes", marks=slow
        ),
        pytest.param("echo more >>notes", "notes", marks=slow),
        pytest.param("cp .env copy; git add copy; git stash -q", ".env", marks=slow),
        pytest.param("sed -i 's/my edit/my edit\\nand more/' a", "a", marks=slow),
    ],
)
async def test_what_the_user_had_not_committed_stops_the_branch(project, start, script, file):
    commit(project, {"a": LINES, ".gitignore": ".env\n"})
    write(project, {".env": "TOKEN=0123456789\n", "notes": LINES.upper(), "a": "my edit\n" + LINES})
    session = await start(project, include=[".env"])
    await session.turn(script)
    before = own_things(project), git(project, "count-objects", "-v")
    with pytest.raises(WorkspaceError, match=f"\n  '{file}': "):
        session.workspace.apply_branch("work")
    assert (own_things(project), git(project, "count-objects", "-v")) == before
    assert session.workspace.has_unapplied()


@slow
async def test_the_branch_is_made_once_the_user_has_committed_their_part(project, start):
    session = await start(write(commit(project, {"a": LINES}), {"a": "mine\n" + LINES, "notes": "mine"}))
    await session.turn("echo agent >>a; git add -A; git commit -qm All")
    with pytest.raises(WorkspaceError, match=r"(?s)'a': an edit.*'notes': a file"):
        session.workspace.apply_branch("work")
    commit(project, {}, "Mine")
    assert session.workspace.apply_branch("work").commits == 1


async def test_a_subfolders_commits_are_replayed_onto_the_real_history(project, start):
    commit(project, {"app/web/a": "1\n", "other": "1"})
    commit(commit(project, {"app/web/a": "2\n"}, "Second"), {"other": "2"}, "Elsewhere")
    session = await start(project / "app/web")
    await session.turn("""git checkout -qb old HEAD~; touch o; git add o; git commit -qm Old
        git checkout -q -
        echo 3 >a; git commit -qam Third; git merge -q -m Merge old; touch new""")
    git(commit(project, {"other": "3", "app/web/a": "moved on"}, "Later"), "branch", "then", "HEAD~")
    session.workspace.apply_branch("work")
    assert subjects(project, "then..work")[1:] == ["Merge", "Old", "Third"]
    assert changed(project, "then..work") == ["app/web/a", "app/web/new", "app/web/o"]
    assert not (project / "app/web/.git").exists()
    assert subjects(project, "work~^2") == ["Old", "First"]


@slow
@pytest.mark.parametrize("script", ["touch new", "touch new; git add new; git commit -qm New"])
@pytest.mark.parametrize("kind", ["unborn", "untracked folder", "dropped"])
async def test_a_branch_needs_no_commit_in_common(project, start, kind, script):
    git(project, "init", "-qb", "main")
    if kind != "unborn":
        commit(project, {"a": "1"})
    if kind == "dropped":
        commit(project, {"b": "1"}, "Dropped")
    folder = write(project / "sub" if kind == "untracked folder" else project, {"mine": "1"})
    session = await start(folder)
    await session.turn(f"git init -q; git config user.name x; git config user.email x; {script}")
    if kind == "dropped":
        for command in (
            "reset -q --hard HEAD~",
            "update-ref -d ORIG_HEAD",
            "reflog expire --expire=now --all",
            "gc -q --prune=now",
        ):
            git(project, *command.split())
    assert session.workspace.apply_branch("work").commits == 1
    expected = {"unborn": ["new"], "untracked folder": ["a", "sub/new"], "dropped": ["a", "b", "new"]}
    assert git(project, "ls-tree", "-r", "--name-only", "work").split() == expected[kind]
    git(project, "fsck")


@slow
async def test_uncommitted_changes_that_clash_with_the_line_get_their_own_branch(project, start):
    session = await start(commit(project, {"a": "1\n"}))
    await session.turn("git checkout -qb fix; echo 2 >a; git commit -qam Fix; git checkout -q -; echo 3 >a")
    refs = session.workspace.apply_branch("work").refs
    assert {ref.name: git(project, "show", f"{ref.name}:a") for ref in refs} == {
        "work": "2\n",
        "work-uncommitted": "3\n",
    }


@slow
async def test_uncommitted_changes_are_stored_as_the_users_git_would(project, start, user_home):
    with open(user_home / ".gitconfig", "a") as settings:
        settings.write('[filter "rot"]\nclean = tr a-z A-Z\nsmudge = tr A-Z a-z\n')
    commit(
        project, {".gitattributes": "*.bin filter=rot\n*.txt eol=crlf\n", "a.bin": "one\n", "a.txt": "1\r\n"}
    )
    session = await start(project)
    await session.turn(r"echo two >>a.bin; printf '2\r\n' >>a.txt")
    session.workspace.apply_branch("work")
    assert git(project, "show", "work:a.bin", "work:a.txt") == "ONE\nTWO\n1\n2\n"


@pytest.fixture
def with_submodule(project, tmp_path):
    library = commit(tmp_path / "library", {"lib.py": "1\n"}, "Library")
    git(commit(project, {"a": "1"}), "submodule", "add", library, "lib")
    return commit(project, {}, "Second")


@pytest.mark.parametrize(
    "ending",
    [
        "true",
        pytest.param("echo 3 >lib/lib.py", marks=slow),
        pytest.param("git mv lib moved; git commit -qm Move", marks=slow),
    ],
)
async def test_a_submodule_gets_its_commits_and_the_project_points_at_them(with_submodule, start, ending):
    project = with_submodule
    session = await start(project)
    await session.turn(f"(cd lib; echo 2 >lib.py; git commit -qam Inner); git commit -qam Outer; {ending}")
    refs = session.workspace.apply_branch("work").refs
    assert [(ref.name, ref.repository) for ref in refs] == [("work", ""), ("work", "lib")]
    path = "moved" if "mv" in ending else "lib"
    assert git(project, "rev-parse", f"work:{path}") == git(project / "lib", "rev-parse", "work")
    assert git(project / "lib", "show", "work:lib.py") == ("3\n" if "3" in ending else "2\n")
    assert not session.workspace.has_unapplied()


@slow
async def test_a_repository_that_the_agent_made_is_a_branch_apart(project, start):
    session = await start(commit(project, {"a": "1"}))
    await session.turn(
        "git init -q tool; cd tool; touch t; git add t; git -c user.name=x -c user.email=x commit -qm Tool"
    )
    assert [ref.name for ref in session.workspace.apply_branch("work").refs] == ["work", "work-tool"]
    assert (subjects(project, "work-tool"), changed(project, "HEAD..work")) == (["Tool"], ["tool/t"])
    await session.turn("git add tool; git commit -qm Link")
    with pytest.raises(WorkspaceError, match=r"'tool': .* none of your repositories"):
        session.workspace.apply_branch("again")


async def test_bad_requests_are_refused(project, start, user_home, monkeypatch):
    git(commit(project, {"a": "1"}), "branch", "taken/inner")
    session = await start(project)
    assert session.workspace.apply_branch("nothing") == ((), 0)
    await session.turn("echo 2 >a")
    before = own_things(project)
    for name in ("taken", "Taken/inner", "taken/inner/most", "-f", "a..b", "a b", "", "HEAD", "x.lock"):
        with pytest.raises(UsageError, match="name"):
            session.workspace.apply_branch(name)
    (user_home / ".gitconfig").write_text("")
    for name in [name for name in os.environ if name.endswith(("EMAIL", "_NAME"))]:
        monkeypatch.delenv(name)
    with pytest.raises(UsageError, match="who you are"):
        session.workspace.apply_branch("work")
    assert own_things(project) == before
    shutil.rmtree(project / ".git")
    with pytest.raises(UsageError, match="not in a git repository"):
        session.workspace.apply_branch("work")


@slow
async def test_a_version_that_the_user_had_only_staged_stops_the_branch(project, start):
    git(write(commit(project, {"a": "1\n"}), {"a": "staged\n"}), "add", "a")
    session = await start(write(project, {"a": "1\n"}))
    await session.turn("touch new; git add new; git commit -qm New")
    with pytest.raises(WorkspaceError, match="'a': an edit"):
        session.workspace.apply_branch("work")


@slow
@pytest.mark.parametrize(
    ("begin", "finish"), [("merge", "commit --no-edit"), ("rebase", "rebase --continue")]
)
async def test_the_agent_can_finish_the_users_operation(project, start, begin, finish):
    git(commit(project, {"a": "1\n", "b": LINES}), "checkout", "-qb", "fix")
    git(commit(project, {"a": "2\n", "b": "top\n" + LINES, "c": "c"}, "Two"), "checkout", "-q", "-")
    commit(project, {"a": "3\n", "b": LINES + "end\n", "d": "d"}, "Three")
    subprocess.run(["git", begin, "fix"], cwd=project, check=False)
    session = await start(project)
    await session.turn(f"printf '2\\n3\\n' >a; git add a; GIT_EDITOR=true git {finish}")
    assert session.workspace.apply_branch("work").commits == 1
    assert git(project, "rev-parse", "work^{tree}") == await session.run("git rev-parse HEAD^{tree}")


@slow
async def test_odd_names_links_and_folders_that_replace_files_are_delivered(project, start, tmp_path):
    session = await start(commit(project, {"file": "1", "folder/a": "1", **dict.fromkeys(ODD_NAMES, "1\n")}))
    await session.turn("""rm -r file folder; for each in ./*; do echo 2 >>"$each"; done; git commit -qam All
        for each in ./*; do echo 3 >>"$each"; done
        mkdir file; touch file/a file.b folder; chmod +x folder; ln -s file link""")
    session.workspace.apply_branch("work")
    git(project, "checkout", "-q", "work")
    assert contents(project) == await session.download(tmp_path / "copy")
    git(project, "fsck", "--strict")


@slow
async def test_a_copy_or_a_clone_in_an_ignored_folder_is_no_part_of_the_project(project, start):
    session = await start(commit(project, {"a": "1\n", ".gitignore": "build/\n"}))
    await session.turn("""mkdir -p build/copy; cp -r .git a .gitignore build/copy; git clone -q . build/clone
        (cd build/copy; git checkout -qb try; git commit -q --allow-empty -m Try); echo 2 >a""")
    assert session.changed() == {"a": "modified"}
    assert [ref.name for ref in session.workspace.apply_branch("work").refs] == [
        "work",
        "work-build-copy",
    ]
    assert session.workspace.apply() == ["a"]


async def test_the_last_commit_has_only_what_git_add_would_add(project, start):
    commit(project, {"a": "1", "local.ini": "1", "old.log": "1", ".gitignore": ".env\n*.out\n"})
    session = await start(write(project, {".env": "TOKEN=0123456789\n"}), include=[".env"])
    await session.turn("echo 1 >run.log")
    await session.turn("""set -e; printf 'local.ini\\n*.log\\n' >>.gitignore; git rm -q --cached local.ini
        git commit -qam Untrack; git worktree add -q side; echo MORE=1 >>.env
        touch new forced.out; git add -f forced.out; git rm -q --cached old.log""")
    session = await forked(session)
    await session.turn("echo 2 >a")
    session.workspace.apply_branch("work")
    files = git(project, "ls-tree", "-r", "--name-only", "work").split()
    assert files == [".gitignore", "a", "forced.out", "new"]
    assert session.workspace.has_unapplied_files()


UPSTREAM = """set -e; git init -q $PWD-up; cd $PWD-up; git config user.name Up; git config user.email up@x
    for n in 1 2 3; do echo $n >u; git add u; GIT_COMMITTER_DATE=2001-01-01T00:00 git commit -qm Up$n; done
    git tag v1; git reset -q --hard HEAD~; cd $OLDPWD
"""


@slow
@pytest.mark.parametrize("options", ["--depth=1 -b v1", "--depth=2 -b v1", "-b v1"])
async def test_a_clone_is_no_work_until_the_agent_commits_in_it(project, start, options):
    session = await start(commit(project, {".gitignore": "vendor/\n"}))
    await session.turn(UPSTREAM + f"git clone -q {options} file://$PWD-up vendor")
    assert not session.workspace.has_unapplied()
    await session.turn("cd vendor; echo 4 >u; git -c user.name=x -c user.email=x commit -qam Mine")
    assert [ref.name for ref in session.workspace.apply_branch("work").refs] == ["work-vendor"]
    assert git(project, "log", "--format=%an %s", "work-vendor") == "Ada Mine\nUp Up3\n"
    assert not session.workspace.has_unapplied()
    git(project, "fsck", "--strict")


@slow
async def test_a_secret_does_not_come_by_way_of_a_clone(project, start):
    commit(project, {".gitignore": ".env\nvendor/\n"})
    session = await start(write(project, {".env": "TOKEN=0123456789\n"}), include=[".env"])
    await session.turn("""set -e; git add -f .env; git commit -qm Oops; git clone -q . vendor
        git reset -q HEAD~
        git -C vendor -c user.name=x -c user.email=x commit -q --allow-empty -m Mine""")
    with pytest.raises(WorkspaceError, match=r"'\.env': a secret"):
        session.workspace.apply_branch("work")


@slow
async def test_commits_that_were_fetched_keep_their_ids_and_authors(project, start):
    session = await start(commit(project, {"a": "1"}))
    await session.turn("""set -e; git clone -q . $PWD-up; git remote add up $PWD-up
        GIT_COMMITTER_DATE=2001-01-01T00:00 git -C $PWD-up -c user.name=Up -c user.email=up@x \\
            commit -q --allow-empty -m Theirs
        git commit -q --allow-empty -m Mine; git push -q up HEAD:refs/heads/mine
        git fetch -q up; git merge -q -m Merge up/$(git branch --show-current)""")
    session.workspace.apply_branch("work")
    people = git(project, "log", "--format=%s %an", "HEAD..work").splitlines()
    assert sorted(people) == ["Merge Ada", "Mine Ada", "Theirs Up"]
    assert git(project, "rev-parse", "work^2") == await session.run("git rev-parse HEAD^2")
    git(project, "fsck", "--strict")


@slow
async def test_one_key_from_a_secret_stops_the_branch_and_its_other_values_do_not(project, start):
    key, public = "k3Yq81LmZx0PaV7tRw52Bn", "0123456789abcdef0123456789"
    commit(project, {".gitignore": ".env\n", "app": f"id = {public}\n"})
    write(project, {".env": f"MODEL=some-long-model-name-20240101\nID={public}\nKEY=sk-{key}\n"})
    session = await start(project, include=[".env"])
    await session.turn("grep MODEL .env >>app; git commit -qam Model")
    assert session.workspace.apply_branch("work").commits == 1
    await session.turn(f"echo 'key = \"sk-{key}\"' >>app; git commit -qam Key")
    with pytest.raises(WorkspaceError, match=r"'\.env': a secret, held as 'app'"):
        session.workspace.apply_branch("again")


async def test_commits_on_a_detached_head_that_was_left_are_delivered(project, start):
    session = await start(commit(project, {"a": "1"}))
    await session.turn("""set -e; git checkout -q --detach; echo 2 >a; git commit -qam Left; git checkout -q -
        git checkout -q --detach; git commit -q --allow-empty -m Draft; git checkout -qb fix
        git commit -q --allow-empty --amend -m Fix""")
    session = await forked(session)
    await session.turn("git commit -q --allow-empty -m More")
    refs = session.workspace.apply_branch("work").refs
    assert [subjects(project, f"HEAD..{ref.name}") for ref in refs] == [["More", "Fix"], ["Left"]]


async def test_refs_that_the_repository_cannot_take_are_explained(project, start, caplog):
    session = await start(commit(project, {"a": "1"}))
    await session.turn("git init -qb own --object-format=sha256 tool; cd tool; git commit --allow-empty -m T")
    session.workspace.apply_branch("work")
    assert [ref.name for ref in session.workspace.unapplied_commits()] == ["own"]
    assert "cannot take tool/own" in caplog.text


async def test_a_short_new_file_may_equal_an_untracked_one_but_no_secret_and_no_longer_one(project, start):
    commit(project, {".gitignore": ".env\n"})
    write(project, {"version": "3.12\n", ".env": "P=42\n", "token": "k3Yq81Lm"})
    session = await start(project, include=[".env"])
    await session.turn("echo 3.12 >one; git add one; git commit -qm One; echo 3.12 >two")
    assert session.workspace.apply_branch("work").commits == 2
    assert git(project, "ls-tree", "--name-only", "work").split() == [".gitignore", "one", "two"]
    await session.turn("cp .env three; cp token four; rm version")
    with pytest.raises(WorkspaceError, match=r"(?s)'\.env': a secret.*'token': a file.*'version': a file"):
        session.workspace.apply_branch("again")
