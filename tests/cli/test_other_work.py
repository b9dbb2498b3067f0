"""Commits and ignored files, from the end of a run to the user's repository."""

import pytest

from harness.testing import bash
from tests.cli.driving import records, through
from tests.workspace.projects import commit, git

ON_A_BRANCH = (
    "git checkout -qb fix; echo two >> notes.txt; git commit -qam 'Add <two>'; git checkout -q -; "
    "echo 1 > run.log"
)


@pytest.mark.slow
def test_every_view_names_commits_and_ignored_files_and_its_advice_delivers_them(farhand, model, project):
    commit(project, {".gitignore": "*.log\n"})
    git(project, "config", "user.name", "Test")
    git(project, "config", "user.email", "test@example.invalid")
    server = model(bash(ON_A_BRANCH), "Done.", "Done.")
    run = farhand("run", "Fix.", "--session=s", "--json", *through(server))
    outcome = records(run.out)[-1]
    assert [(ref["name"], ref["commits"][0]["subject"]) for ref in outcome["commits"]] == [
        ("fix", "Add <two>")
    ]
    assert outcome["left_behind"] == [{"path": "run.log", "reason": "ignored", "stored": True}]
    assert records(farhand("show", "s", "--json").out)[-1]["commits"] == outcome["commits"]
    for shown in (run.err, farhand("diff", "s").err, farhand("show", "s").out):
        assert "farhand apply s --branch NAME" in shown
        assert "1 commit: Add <two>" in shown
        assert "run.log (ignored by git)" in shown
    page = farhand("show", "s", "--html", "-").out.partition("<h3>Commits")[2].partition("<h2")[0]
    assert ("Add &lt;two&gt;" in page, "run.log" in page) == (True, True)

    assert "--branch" in farhand("rm", "s", status=1).err
    farhand("apply", "s", "--branch", "mine")
    farhand("apply", "s", "--with-ignored", "*.log")
    farhand("rm", "s")
    assert (git(project, "show", "mine:notes.txt"), (project / "run.log").read_text()) == (
        "one\ntwo\n",
        "1\n",
    )


def test_files_that_the_sandboxs_git_tracks_are_in_the_diff(farhand, model, project):
    commit(project, {".gitignore": "*.log\ndist/\n"})
    script = (
        "mkdir -p dist node_modules/m; touch want.log dist/a node_modules/m/{patched,other}; "
        "git add -f want.log node_modules/m/patched; git commit -qm Add; git add -f dist"
    )
    run = farhand("run", "Add.", "--json", *through(model(bash(script), "Done.")))
    changed = [change["path"] for change in records(run.out)[-1]["changes"]]
    assert changed == ["dist/a", "node_modules/m/patched", "want.log"]
