"""Include patterns, and ignore rules from outside the project, against git itself."""

import os
import random
import subprocess

import pytest

from harness.sandbox import Sandbox
from harness.workspace import WorkspaceSpec, survey
from harness.workspace.select import rules
from tests.workspace.projects import Session, commit, git, write

FOLDERS = ("a", "b", "a.d", "é")
FILES = ("x", "a.env", "b1", "!x", "#x", "two words", "*", "bad\udcff")
GLOBS = (
    *FOLDERS,
    "x",
    "*",
    "**",
    "?",
    "a*",
    "*.env",
    "[ab]",
    "[!a]*",
    "b[[:digit:]]",
    "\\*",
    "* *",
    "*x",
)


def copied(project, **options):
    return {os.fsdecode(path) for path in survey(WorkspaceSpec(project, **options)).files}


def some_paths(rng, count):
    return {"/".join([*rng.choices(FOLDERS, k=rng.randrange(4)), rng.choice(FILES)]) for _ in range(count)}


def some_pattern(rng):
    body = "/".join(rng.choices(GLOBS, k=rng.choice([1, 1, 2, 2, 3, 4])))
    return rng.choice(["", "", "/"]) + body + rng.choice(["", "", "", "/"])


def ignored_by_git(folder, paths):
    question = b"".join(b"./" + path + b"\0" for path in paths)
    command = ["git", "-C", folder, "check-ignore", "--no-index", "--stdin", "-z"]
    done = subprocess.run(command, input=question, capture_output=True)
    assert done.returncode in (0, 1), done.stderr
    return {name[2:] for name in done.stdout.split(b"\0")[:-1]}


def test_a_pattern_reaches_the_files_that_it_would_in_git(project):
    rng = random.Random(1)
    git(project, "init", "-q")
    paths = set(map(os.fsencode, some_paths(rng, 150)))
    hits = 0
    for pattern in (os.fsencode(some_pattern(rng)) for _ in range(200)):
        (project / ".gitignore").write_bytes(pattern + b"\n")
        named = {path for path in paths if rules.matches(pattern, path, is_file=True)}
        folders = {folder for folder in rules.folders_of(paths) if rules.matches(pattern, folder)}
        reached = named | {path for path in paths if folders.intersection(rules.parents(path))}
        assert reached == ignored_by_git(project, paths), pattern
        if b"/" in pattern.rstrip(b"/"):
            assert all(rules.may_match_below(pattern, each) for each in rules.folders_of(named | folders))
        hits += bool(reached)
    assert hits > 80


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("config/*.env", {"config/dev.env"}),
        ("./config/*.env", {"config/dev.env"}),
        ("config/**/*.env", {"config/dev.env", "config/prod/live.env"}),
        ("config/*", {"config/dev.env", "config/a.txt", "config/prod/b.txt"}),
        ("config/**", {"config/a.txt", "config/prod/b.txt"}),
        ("/config", {"config/a.txt", "config/prod/b.txt"}),
        ("config/dev.env/", set()),
        ("*.env", set()),
        ("config/[z-a]", set()),
        ("config/x\\", set()),
    ],
)
def test_a_pattern_copies_no_secret_that_it_does_not_name(project, pattern, expected):
    commit(project, {".gitignore": "config/\n"})
    names = (
        "config/dev.env",
        "config/a.txt",
        "config/prod/live.env",
        "config/prod/b.txt",
        "app/config/c.txt",
    )
    write(project, dict.fromkeys(names, ""))
    assert copied(project, include=[pattern]) - {".gitignore"} == expected


def test_an_uncommitted_subfolder_gets_the_files_that_git_shows_in_it(project, user_home):
    rng = random.Random(2)
    git(project, "init", "-q")
    folder = write(project / "a/b", dict.fromkeys((p for p in some_paths(rng, 40) if "env" not in p), ""))
    sources = (user_home / "git/ignore", project / ".git/info/exclude", project / ".gitignore")
    compared = 0
    for _ in range(60):
        for source in (*sources, project / "a/.gitignore"):
            starts = rng.choices(["", "", "!", "a/b/", "/b/", "**/", "!a/*/"], k=2)
            text = "".join(start + some_pattern(rng) + rng.choice(["\n", "\r\n", " \n"]) for start in starts)
            write(source.parent, {source.name: rng.choice(["", "\ufeff"]) + text.removesuffix("\n")})
        listing = subprocess.check_output(["git", "-C", folder, "ls-files", "-zo", "--exclude-standard"])
        if shown := set(os.fsdecode(listing).split("\0")[:-1]):
            assert copied(folder) == shown
            compared += 1
    assert compared > 20


@pytest.mark.parametrize("rule", ["*", "/*", "app/", "/work", "work/app/*", "work/**", "*\n!*/\n!.gitignore"])
def test_a_folder_that_is_itself_ignored_is_copied_under_the_other_rules(project, rule):
    git(write(project, {".gitignore": f"{rule}\nlocal.json\n/work/app/notes\n"}), "init", "-q")
    files = {"main.py": "", "src/notes": "", ".gitignore": ""}
    folder = write(project / "work/app", files | {"notes": "", "src/local.json": ""})
    assert copied(folder) == set(files)


@pytest.mark.parametrize("place", ["alone", "uncommitted", "committed", "history withheld"])
async def test_the_same_rules_judge_the_users_files_and_the_agents(
    project, user_home, create, tmp_path, place
):
    write(user_home, {"mine": "\ufeff*.mine\r\n"})
    write(user_home, {".gitconfig": f"[core]\nexcludesFile = {user_home}/mine\n"})
    folder, ignored = write(project / "app", {"main.py": "", "answer": ""}), ["{}.mine"]
    if place != "alone":
        git(write(project, {".gitignore": "/app/*.top\r\n/*.txt\r\n"}), "init", "-q")
        write(project, {".git/info/exclude": "app/deep/*.private"})
        ignored += ["{}.top", "deep/{}.private"]
    if place in ("committed", "history withheld"):
        commit(project, {})
    write(folder, dict.fromkeys([name.format("old") for name in [*ignored, "{}.txt"]], ""))
    exclude = ["answer"] if place == "history withheld" else []
    assert copied(folder, exclude=exclude) - {"answer"} == {"main.py", "old.txt"}

    async with Sandbox.open(engine="host") as box:
        session = Session(box, create(folder, workdir=str(tmp_path / "work"), exclude=exclude))
        await session.workspace.copy_in(box)
        await session.turn(
            f"mkdir -p deep; for f in {' '.join(ignored).format(*['new'] * 3)} new.txt; do echo $f >$f; done"
        )
        assert session.changed() == {"new.txt": "added"}
        if place == "committed":
            assert await session.run("git status --short") == "?? new.txt\n?? old.txt\n"
