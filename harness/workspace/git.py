"""Runs the host's git, and finds the user's repository for a folder."""

import os
import re
import subprocess
import tempfile
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self

from harness.workspace.errors import GitError

MINIMUM_VERSION = (2, 25)
_INSTALL = "Farhand keeps checkpoints with git: install version {}.{} or later.".format(*MINIMUM_VERSION)
_CONFIG_LOCATIONS = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")


@dataclass(frozen=True)
class Git:
    """A way to run git: the options before its subcommand, and its environment. Call it to run one."""

    options: tuple[str, ...]
    env: Mapping[str, str]

    @classmethod
    def sealed(cls, git_dir: Path, work_tree: str | Path | None = None, **env: str) -> Self:
        """For Farhand's own repositories: no configuration, attributes or variables of the user's."""
        options = ("-C", str(work_tree), "--work-tree=.") if work_tree else ("-C", str(git_dir))
        env |= {
            "PATH": os.environ.get("PATH", os.defpath),
            "LC_ALL": "C",
            "GIT_DIR": str(git_dir),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
        }
        return cls(options, env)

    @classmethod
    def of_user(cls, folder: str) -> Self:
        """For reading the user's repository. Their settings count, since they say what is ignored."""
        env = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k in _CONFIG_LOCATIONS}
        env |= {
            "LC_ALL": "C",
            "GIT_OPTIONAL_LOCKS": "0",
            "GIT_NO_LAZY_FETCH": "1",
            "GIT_NO_REPLACE_OBJECTS": "1",
        }
        return cls(("-C", folder, "-c", "core.fsmonitor=", "-c", "core.precomposeUnicode=false"), env)

    def configured(self, setting: str) -> "Git":
        """The same git with one more `key=value` setting."""
        return Git((*self.options, "-c", setting), self.env)

    def writing_to(self, objects: Path, borrowing: Path | None = None) -> "Git":
        """The same git with another folder of objects, so that it adds none to its own repository."""
        env = {**self.env, "GIT_OBJECT_DIRECTORY": str(objects)}
        if borrowing:
            env["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = os.fsdecode(quote(os.fsencode(borrowing)))
        return Git(self.options, env)

    def __call__(self, *arguments: str, stdin: bytes | IO[bytes] = b"", ok: Container[int] = (0,)) -> bytes:
        """Runs a subcommand and returns its stdout. Raises GitError unless its exit status is in `ok`."""
        status, output, complaint = self.attempt(*arguments, stdin=stdin)
        if status not in ok:
            raise self.failure(arguments[0], complaint)
        return output

    def attempt(self, *arguments: str, stdin: bytes | IO[bytes] = b"") -> tuple[int, bytes, bytes]:
        """Runs a subcommand, and returns its exit status, stdout and stderr. `stdin` may be an open file."""
        source, data = (subprocess.PIPE, stdin) if isinstance(stdin, bytes) else (stdin, None)
        with self.start(*arguments, stdin=source, stderr=subprocess.PIPE) as process:
            output, complaint = process.communicate(data)
        return process.returncode, output, complaint

    def renames(self, *arguments: str) -> list[tuple[bytes, bytes]]:
        """The old and the new path of each rename or copy that `diff-tree` finds with these arguments."""
        fields = records(self("diff-tree", "-r", "-z", "--name-status", "--diff-filter=CR", *arguments))
        return list(zip(fields[1::3], fields[2::3], strict=True))

    @contextmanager
    def feeding(self, *arguments: str, output: IO[bytes]) -> Iterator[IO[bytes]]:
        """Yields the command's stdin, for input too large to hold in memory."""
        with tempfile.TemporaryFile() as complaint:
            process = self.start(*arguments, stdin=subprocess.PIPE, stdout=output, stderr=complaint)
            assert process.stdin
            try:
                # If git stops reading, its own complaint says why.
                with suppress(BrokenPipeError), process.stdin:
                    yield process.stdin
            finally:
                process.wait()
            if process.returncode:
                complaint.seek(0)
                raise self.failure(arguments[0], complaint.read())

    def start(self, *arguments: str, **streams: Any) -> "subprocess.Popen[bytes]":
        """Starts a subcommand. `streams` go to `Popen`, and stdout is a pipe by default."""
        streams.setdefault("stdout", subprocess.PIPE)
        try:
            # In a session of its own, a Ctrl-C at the terminal does not kill the run's last checkpoint.
            return subprocess.Popen(
                ["git", *self.options, *arguments], env=self.env, start_new_session=True, **streams
            )
        except FileNotFoundError:
            raise GitError(f"git is not on the PATH. {_INSTALL}") from None

    def failure(self, command: str, complaint: bytes) -> GitError:
        """The error for a subcommand that failed with this stderr. It blames a git that is too old."""
        try:
            installed_version()
        except GitError as cause:
            return cause
        return GitError(f"`git {command}` failed: {complaint.decode(errors='replace').strip()[-2000:]}")


def installed_version() -> str:
    """Such as "git version 2.47.1". Raises GitError if git is missing or too old."""
    banner = Git((), os.environ).attempt("version")[1].decode(errors="replace").strip()
    if tuple(map(int, re.findall(r"\d+", banner)[:2])) < MINIMUM_VERSION:
        raise GitError(f"{banner or 'git'} is too old. {_INSTALL}")
    return banner


def initialise(git_dir: Path, config: str, head: bytes = b"ref: refs/heads/main") -> None:
    """Lays out an empty repository, with no hooks and without the cost of a process."""
    for name in ("objects/pack", "objects/info", "refs", "info"):
        (git_dir / name).mkdir(parents=True, exist_ok=True)
    (git_dir / "HEAD").write_bytes(head + b"\n")
    (git_dir / "config").write_bytes(os.fsencode(config))


def quote(path: bytes) -> bytes:
    """Quotes a path as `fast-import` and the list of alternates read it."""
    return b'"%s"' % re.sub(rb'["\\\n]', lambda match: b"\\%03o" % match[0][0], path)


def lines(items: Iterable[str | bytes], end: bytes = b"\n") -> bytes:
    """Joins items as the stdin of a command that reads one from each line. For `-z`, `end` is NUL."""
    return b"".join(os.fsencode(item) + end for item in items)


def records(output: bytes) -> list[bytes]:
    """Splits the output of a `-z` command."""
    return output.split(b"\0")[:-1]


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
        """Returns None if the folder is in no git working tree."""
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
        """Git with the user's settings, run in the folder."""
        return Git.of_user(self.folder)

    @property
    def objects(self) -> Path:
        """The repository's object directory."""
        return self.common_dir / "objects"

    def settings(self) -> dict[str, str]:
        """The user's git configuration as it applies in the folder."""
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
