import os
import subprocess

import pytest

from harness.testing import bash
from tests.cli.driving import through
from tests.workspace.projects import commit, git, write


@pytest.fixture
def run(farhand, model):
    def session(script, *words):
        farhand(*words, "Go on", *through(model(bash(script), "Done.", "They stay ignored.")))

    return session


@pytest.mark.slow
def test_parts_markers_and_undo_after_rm(farhand, run, project):
    commit(project, {"src/a": "0\n", "src/b": "0\n", ".gitignore": "*.log\n"})
    write(project, {"draft": "my only copy\n"})
    run(
        "echo 1 | tee src/a src/b notes.txt run.log; rm draft",
        "run",
        "--session",
        "first",
        "--engine",
        "host",
    )
    write(project, {"notes.txt": "mine\n"})
    assert "--markers" in farhand("apply", status=1).err

    farhand.folder = project / "src"
    done = farhand("apply", "--only", "a", "--only", "../src/b")
    assert done.out == f"  src/a\n  src/b\nApplied 2 files to {project}.\n"
    assert "farhand apply first --with-ignored" in done.err
    assert "src/draft" in farhand("apply", "--only", "draft", status=2).err
    assert "src/a" not in farhand("diff").out

    done = farhand("apply", "--markers", "--with-ignored", "*.log", status=1)
    assert "markers in 1 file:\n  notes.txt\n" in done.out
    assert done.out.endswith("farhand apply first --undo\n")
    assert not done.err
    done = farhand("diff")
    assert (done.out, "farhand diff first --all" in done.err) == ("", True)
    assert "4 files changed" in farhand("diff", "--all", "--stat").out

    farhand("rm", "first")
    write(project, {"src/a": "edited since\n"})
    assert "3 files" in farhand("apply", "fi", "--undo").out
    assert [(project / name).read_text() for name in ("draft", "notes.txt")] == ["my only copy\n", "mine\n"]
    saved = farhand("apply", "--undo", status=1).out.split("src/a: your earlier version is ")[1].strip()
    assert (project / saved).read_text() == (project / "src/b").read_text() == "0\n"
    assert "no apply" in farhand("apply", "--undo", status=1).err


@pytest.mark.parametrize("words", ["--undo --only a", "--branch b --markers"])
def test_options_that_make_no_sense_together(farhand, words):
    assert "cannot be used together" in farhand("apply", *words.split(), status=2).err


@pytest.mark.slow
def test_a_fork_goes_on_after_its_parent_is_applied(farhand, run, project):
    run("echo two > notes.txt; umask 077; echo 1 >token", "run", "--session", "parent")
    farhand("fork", "parent", "--session", "child")
    farhand("apply", "parent")
    run("echo three > notes.txt", "resume", "child")
    subprocess.run(
        ["git", "apply", "--check"], input=farhand("diff", "child").stdout, cwd=project, check=True
    )
    assert "Applied 1 file" in farhand("apply", "child").out
    assert (project / "notes.txt").read_text() == "three\n"
    assert os.stat(project / "token").st_mode & 0o777 == 0o600
    farhand("apply", "--undo")
    assert "farhand apply child" in farhand("rm", "child", status=1).err


@pytest.mark.slow
def test_commits_are_named_until_a_branch_delivers_them(farhand, run, project):
    commit(project, {})
    git(project, "config", "user.name", "User")
    git(project, "config", "user.email", "user@example.invalid")
    script = "git checkout -qb fix; echo two >>notes.txt; git commit -qam Fix; echo 1 >loose"
    run(script, "run", "--session", "first", "--engine", "host")
    assert "farhand apply first --branch" in farhand("diff").err

    done = farhand("apply", "--branch", "theirs")

    assert ("Delivered 2 commits" in done.out, done.err) == (True, "")
    assert git(project, "diff", "--name-only", "HEAD", "theirs").split() == ["loose", "notes.txt"]
    assert git(project, "status", "--porcelain") == ""
    assert "+two" in farhand("diff").out
    farhand("rm", "first")
