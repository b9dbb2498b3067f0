import dataclasses
import json
import os
import subprocess
import sys

import pytest

from harness.errors import UsageError
from harness.workspace import GitError, WorkspaceError, WorkspaceSpec, survey
from harness.workspace.select import rules
from tests.workspace.projects import commit, git, write


def copied(project, **options):
    return {os.fsdecode(path) for path in survey(WorkspaceSpec(project, **options)).files}


def test_a_spec_survives_json(project):
    spec = WorkspaceSpec(project, workdir="/app/", mode="mount", include=["a"])
    assert WorkspaceSpec(**json.loads(json.dumps(dataclasses.asdict(spec)))) == spec


@pytest.mark.parametrize("options", [{"workdir": "/"}, {"workdir": "app"}, {"mode": "mount"}, {"mode": "x"}])
def test_a_senseless_spec_is_refused(options):
    with pytest.raises(UsageError):
        WorkspaceSpec(**options)


def test_the_home_folder_and_all_above_it_are_refused(user_home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(user_home))
    (tmp_path / "link").symlink_to(user_home)
    for source in ("~", tmp_path, tmp_path / "link", "/"):
        with pytest.raises(UsageError, match="home folder"):
            survey(WorkspaceSpec(source))


@pytest.mark.parametrize("with_git", [True, False])
def test_what_stays_behind_is_named_with_a_way_to_get_it_in(project, with_git):
    files = {"a.py": "", ".gitignore": "*.log\n", ".env.example": "", "web/package.json": ""}
    (commit if with_git else write)(project, files)
    write(
        project, dict.fromkeys([".env", "k/id_rsa", "x.log", "web/node_modules/m.js", "env/pyvenv.cfg"], "")
    )
    write(project, {"__pycache__/a.pyc": ""})
    found = survey(WorkspaceSpec(project))
    assert set(found.files) == set(map(os.fsencode, files))
    dependencies, secrets = found.notices
    assert "env, web/node_modules" in dependencies
    assert "a setup command" in dependencies
    assert ".env, k/id_rsa" in secrets
    assert "include=['.env']" in secrets


def test_tracked_files_go_in_whatever_they_look_like(project):
    commit(project, {"test.key": "", "node_modules/fixture.js": "", "old.log": ""})
    write(project, {".gitignore": "*.log\n", "new.log": "", "node_modules/installed.js": ""})
    assert copied(project) == {"test.key", "node_modules/fixture.js", "old.log", ".gitignore"}


def test_include_reaches_into_ignored_folders_and_reports_a_typo(project):
    commit(project, {".gitignore": "data/\nbuild/\n"})
    write(project, dict.fromkeys([".env", "data/a/x.csv", "data/a/x.bin", "build/o", "build/.npmrc"], ""))
    include = [".env", "data/**/*.csv", "build/", "nope"]
    assert copied(project, include=include) == {".gitignore", ".env", "data/a/x.csv", "build/o"}
    assert survey(WorkspaceSpec(project, include=include)).notices[-1] == "include=['nope'] matched nothing."


def test_a_tracked_folder_that_became_a_link_is_not_followed(project, user_home):
    commit(project, {"conf/token": "old"})
    write(user_home, {"token": "secret"})
    (project / "conf/token").unlink()
    (project / "conf").rmdir()
    (project / "conf").symlink_to(user_home)
    assert copied(project) == {"conf"}


def test_a_folder_that_an_outer_repository_ignores_is_a_project_of_its_own(project):
    commit(project, {".gitignore": "scratch/\n"})
    found = survey(WorkspaceSpec(write(project / "scratch", {"a": ""})))
    assert (set(found.files), found.checkouts) == ({b"a"}, {})


def test_the_state_folder_is_never_copied(project, monkeypatch):
    monkeypatch.setenv("FARHAND_HOME", str(project / "state"))
    assert copied(write(project, {"a": "", "state/sessions.db": ""})) == {"a"}


def test_limits(project, monkeypatch):
    write(project, {"a": "", "b": "", "huge": ""})
    os.truncate(project / "huge", rules.MAX_FILE_BYTES + 1)
    assert survey(WorkspaceSpec(project)).left_out == [("huge", "too large")]
    monkeypatch.setattr(rules, "MAX_FILES", 1)
    with pytest.raises(WorkspaceError, match="too large"):
        survey(WorkspaceSpec(project))


def test_missing_git_is_a_clear_error(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project))
    with pytest.raises(GitError, match="install version"):
        survey(WorkspaceSpec(project))


def test_the_users_repository_is_only_read(project, create):
    commit(project, {"a": "1"})
    write(project, {"b": "staged"})
    git(project, "add", "b")

    def state():
        return {path: path.stat().st_mtime_ns for path in project.rglob("*")}

    before = state()
    create(project)
    assert state() == before


@pytest.mark.parametrize(
    "path",
    [
        ".git/x",
        "a/.GIT/x",
        ".git ./x",
        "GIT~1/x",
        ".g\u200cit/x",
        ".git::$DATA",
        "a\\.git\\x",
        "../x",
        "/x",
        "",
    ],
)
def test_git_is_recognised_in_every_spelling(path):
    assert not rules.is_storable(path.encode())


def test_diff_and_apply_import_nothing_heavy():
    script = (
        "import sys, harness.workspace; print(*{'grpc', 'docker', 'pydantic', 'anyio'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b""
