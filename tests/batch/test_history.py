"""A hidden file must not reach the agent through git's history."""

import subprocess

import pytest

from harness import WorkspaceSpec
from harness.batch.hidden_paths import HiddenPaths
from harness.workspace.select.survey import survey

ADD = "git add check.sh && git commit -qm add"
DROP = "git rm -q --cached check.sh && git commit -qm drop"
PASTS = {
    "never committed": ("true", False),
    "only stashed": ("git stash -qu", False),
    "an old commit": (f"{ADD} && {DROP}", True),
    "another branch": (f"git checkout -qb other && {ADD} && git checkout -q -", True),
    "a merged branch": (
        f"git checkout -qb other && {ADD} && {DROP} && git checkout -q - && "
        "git merge -q --no-ff -m merge other && git branch -qD other",
        True,
    ),
}


@pytest.mark.parametrize("folder", [".", "part"])
@pytest.mark.parametrize("past", PASTS)
def test_history_stays_behind_only_if_a_commit_holds_a_hidden_file(tmp_path, folder, past):
    steps, exposed = PASTS[past]
    source = tmp_path / "project" / folder
    source.mkdir(parents=True)
    script = (
        f"git init -q && git config user.name a && git config user.email a@example.com && cd {folder} && "
        f"touch code.py check.sh && git add code.py && git commit -qm first && {steps} && touch check.sh"
    )
    subprocess.run(script, shell=True, cwd=tmp_path / "project", check=True)
    hidden = HiddenPaths([source / "check.sh", source / "*.py"])
    found = survey(hidden.exclude_from(WorkspaceSpec(str(source))))
    assert list(found.files) == [b"code.py"]
    assert (found.git_folders, found.left_out) == (
        ([], [("check.sh", "history")]) if exposed else ([".git"], [])
    )
