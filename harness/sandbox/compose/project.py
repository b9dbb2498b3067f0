"""`Project`: decides which of the host's paths a Compose file may name."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from harness.errors import advice
from harness.sandbox.compose.source import Compose, ComposeError
from harness.secret_names import is_secret_path, looks_secret

logger = logging.getLogger(__name__)

_NAMES_SHOWN = 5


def trust_option() -> str:
    """How the user of this program says that a Compose file is trusted."""
    return advice("trust-environment", "trust_environment=True")


@dataclass(frozen=True, slots=True)
class Project:
    """The part of the host's disk that belongs to a Compose file."""

    directory: Path
    """Where relative paths start."""
    root: Path | None
    """The directory that paths may not leave without trust, with no links in it. None: there is none."""
    is_trusted: bool
    is_exact: bool = False
    """Its files are sent whatever they are named, but for those that hold the user's own keys."""
    _left_out: dict[str, tuple[str, ...]] = field(default_factory=dict, init=False)

    @classmethod
    def of(cls, compose: Compose, is_trusted: bool) -> "Project":
        """Find the project of some Compose files. Raises ComposeError if one of them is missing."""
        if not compose.files and not compose.documents:
            raise ComposeError("A Compose needs at least one file or document.")
        for file in compose.files:
            if not os.path.isfile(file):
                raise ComposeError(f"There is no Compose file at {file}.")
        beside = os.path.dirname(compose.files[0]) if compose.files else None
        if not (directory := compose.directory or beside or compose.project):
            return cls(Path("/"), None, is_trusted)
        root = Path(compose.project).resolve() if compose.project else _root_of(Path(directory).resolve())
        if not compose.project and (source := compose.workspace and compose.workspace.source):
            root = Path(source) if root.is_relative_to(source) else root
        if not compose.project and not is_trusted and _holds_home(root):
            return cls(Path(directory), None, is_trusted)
        return cls(Path(directory), root, is_trusted, is_exact=compose.exact)

    @property
    def working_directory(self) -> str:
        """What `${PWD}` is to a file that sees none of the host's variables: a place in the project."""
        with suppress(OSError):
            if self.holds(current := os.getcwd()):
                return current
        return str(self.directory)

    @property
    def outside(self) -> str:
        """Says where a path is that `holds` denies."""
        return f"outside the project ({self.root or 'there is none, and a home directory is not one'})"

    def holds(self, path: str | Path) -> bool:
        """Whether a path is in the project, once links are followed."""
        # Compose takes ".." off by the letter, and the kernel after following links.
        readings = map(Path, map(os.path.realpath, (path, os.path.normpath(path))))
        # With no HOME, Compose leaves "~" as a name.
        return "~" not in Path(path).parts and all(self.root in (p, *p.parents) for p in readings)

    def is_secret(self, path: str) -> bool:
        """Whether a path in the project, or what it links to, is a secret that must not be sent."""
        if self.is_trusted:
            return False
        names = (os.path.relpath(path, self.directory), os.path.relpath(os.path.realpath(path), self.root))
        is_named = any(is_secret_path(os.fsencode(name)) for name in names)
        return (is_named and self._withholds(path)) or any(_is_git_config(Path(name)) for name in names)

    def secrets_in(self, folder: str) -> tuple[str, ...]:
        """The relative paths in a folder that a copy or a build must leave out. Secrets are logged."""
        if (folder := os.path.realpath(folder)) not in self._left_out:  # Services often share one.
            self._left_out[folder] = self._find_secrets(folder)
        return self._left_out[folder]

    def _withholds(self, secret: str) -> bool:
        """An exact reading withholds only a `.env` at or above the working directory, where keys are kept."""
        path = Path(os.path.realpath(secret))
        return not self.is_exact or (path.name.startswith(".env") and Path.cwd().is_relative_to(path.parent))

    def _find_secrets(self, folder: str) -> tuple[str, ...]:
        found: list[str] = []
        git_settings: list[str] = []  # They may hold a token, but are in too many folders to warn of.
        for parent, folders, files in () if self.is_trusted else os.walk(folder):
            if ".git" in Path(parent).parts:
                paths = filter(_is_git_config, (Path(parent, name) for name in files))
                git_settings += (os.path.relpath(path, folder) for path in paths)
                folders[:] = (name for name in folders if name not in ("objects", "refs", "logs"))
                continue
            named = (name for name in (*folders, *files) if looks_secret(os.fsencode(name)))
            names = {name for name in named if self._withholds(os.path.join(parent, name))}
            found += (os.path.relpath(os.path.join(parent, name), folder) for name in sorted(names))
            folders[:] = (name for name in folders if name not in names)
        if found:
            shown = ", ".join(map(repr, found[:_NAMES_SHOWN])) + (" and more" if found[_NAMES_SHOWN:] else "")
            message = "Files in %s that look like secrets were left out: %s. To send them: %s"
            logger.warning(message, folder, shown, trust_option())
        return (*found, *git_settings)


def _is_git_config(path: Path) -> bool:
    return ".git" in path.parts and path.name in ("config", "config.worktree")


def _holds_home(folder: Path) -> bool:
    return Path(os.path.realpath(os.path.expanduser("~"))).is_relative_to(folder)


def _root_of(directory: Path) -> Path:
    # A home directory is sometimes a repository, and a virtual environment often lies in one.
    candidates = list(
        takewhile(
            lambda folder: not _holds_home(folder) and folder.name not in ("site-packages", "dist-packages"),
            (directory, *directory.parents),
        )
    )
    repositories = (folder for folder in candidates if (folder / ".git").exists())
    packages = (folder for folder in reversed(candidates) if (folder / "__init__.py").exists())
    return next(repositories, None) or next(packages, directory)
