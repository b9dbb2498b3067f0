import os
import shutil
from pathlib import Path

from harness.skills import find_skills
from harness.skills.install import MAX_BYTES, stage
from tests.skills.folders import write_skill


def staged(skills, folder):
    warnings = stage(skills, folder)
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir()}
    return files, {Path(warning.path).name for warning in warnings}


def test_a_projects_skill_brings_its_files_and_no_secret(project, home, tmp_path):
    skill = write_skill(project / ".agents/skills/s")
    (skill / "SKILL.md").rename(skill / "skill.md")
    (project / ".git").mkdir()
    for path in (
        tmp_path / "notes",
        project / ".env",
        project / ".git/config",
        project / "guide",
        skill / ".env",
    ):
        path.write_text("text")
    links = {
        "out": "../notes",
        "up": "..",
        "env": ".env",
        "git": ".git/config",
        "loop": ".",
        "guide": "guide",
    }
    for name, target in links.items():
        (skill / name).symlink_to(project / target)
    os.mkfifo(skill / "pipe")
    files, warned = staged(find_skills(project, home).skills, tmp_path / "staged")
    assert files == {"s/SKILL.md", "s/guide"}
    assert warned == {"out", "up", "env", "git", "loop", "pipe", ".env"}


def test_a_users_skill_may_be_linked_file_by_file(project, home, tmp_path):
    original = write_skill(tmp_path / "dotfiles/s")
    (original / "run").touch()
    (home / "diary").touch()
    (home / ".agents/skills/s").mkdir()
    for target in (original / "SKILL.md", original / "run", home / "diary"):
        (home / ".agents/skills/s" / target.name).symlink_to(target)
    assert staged(find_skills(project, home).skills, tmp_path / "staged") == (
        {"s/SKILL.md", "s/run"},
        {"diary"},
    )


def test_a_skill_that_has_gone_grown_or_become_a_link_spares_the_rest(project, home, tmp_path):
    gone, huge, moved, _ = (write_skill(project / ".agents/skills" / name) for name in ("a", "b", "c", "d"))
    skills = find_skills(project, home).skills
    shutil.rmtree(gone)
    with (huge / "data").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    moved.symlink_to(moved.rename(tmp_path / "outside"))
    assert staged(skills, tmp_path / "staged") == ({"d/SKILL.md"}, {"a", "b", "c"})
