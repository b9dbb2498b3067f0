"""What the user's git knows about a folder."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness.workspace.git import Git, records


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

    @property
    def objects(self) -> Path:
        return self.common_dir / "objects"

    def settings(self) -> dict[str, str]:
        entries = os.fsdecode(self.git("config", "--list", "-z")).split("\0")[:-1]
        return {key: value if given else "true" for key, given, value in (e.partition("\n") for e in entries)}

    def once_committed(self, paths: list[bytes]) -> list[bytes]:
        """Some of these paths if any commit holds one, and all of them if the history cannot be read."""
        if not paths:
            return []
        named = ["--", *(f":(literal){os.fsdecode(path)}" for path in paths)]
        search = ("rev-list", "-n1", "--full-history", "--exclude=refs/stash", "--all")
        status, commit, _ = self.git.attempt(*search, *named)
        if status or not commit:
            return paths if status else []
        listing = ("diff-tree", "-r", "-m", "-z", "--root", "--relative", "--name-only", "--no-commit-id")
        return records(self.git(*listing, commit.decode().strip(), *named)) or paths
