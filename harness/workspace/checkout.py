"""What the user's git knows about a folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness.workspace.git import Git


@dataclass(frozen=True)
class Checkout:
    """A folder in a git working tree: its top, or a subfolder."""

    folder: str
    git_dir: Path
    common_dir: Path
    """Differs from `git_dir` in a linked worktree."""
    prefix: str
    """The way from the top of the working tree to the folder: empty, or ending in a slash."""

    @classmethod
    def find(cls, folder: str) -> Self | None:
        git = Git.of_user(folder)
        status, output, complaint = git.attempt(
            "rev-parse", "--is-inside-work-tree", "--absolute-git-dir", "--git-common-dir", "--show-prefix"
        )
        if status and b"not a git repository" not in complaint:
            raise git.failure("rev-parse", complaint)
        if status or not output.startswith(b"true"):
            return None
        _, git_dir, common_dir, prefix = os.fsdecode(output[:-1]).split("\n", 3)
        return cls(folder, Path(git_dir), Path(folder, common_dir), prefix)

    @property
    def git(self) -> Git:
        return Git.of_user(self.folder)

    def settings(self) -> dict[str, str]:
        entries = os.fsdecode(self.git("config", "--list", "-z")).split("\0")[:-1]
        return {key: value if given else "true" for key, given, value in (e.partition("\n") for e in entries)}

    def ignore_files(self, settings: dict[str, str]) -> dict[str, Path]:
        """The ignore rules that hold in the folder but are kept outside it, by where they would lie."""
        config_home = os.environ.get("XDG_CONFIG_HOME") or "~/.config"
        personal = settings.get("core.excludesfile", f"{config_home}/git/ignore")
        files = {
            "personal": Path(self.folder, os.path.expanduser(personal)),
            "exclude": self.common_dir / "info/exclude",
        }
        steps = self.prefix.split("/")[:-1]
        for depth in range(len(steps)):
            above = Path(self.folder).parents[len(steps) - depth - 1]
            files["/".join([*steps[:depth], ".gitignore"])] = above / ".gitignore"
        return {name: path for name, path in files.items() if os.path.isfile(path)}
