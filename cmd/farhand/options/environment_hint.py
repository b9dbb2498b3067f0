"""Tells the user, once for each project, of a dev container or a Compose file that no option has chosen."""

import hashlib
import shlex
from contextlib import suppress
from pathlib import Path

from farhand.display import terminal
from farhand.options.groups import RunOptions
from harness.home import state_folder

_DEVCONTAINERS = (
    ".devcontainer/devcontainer.json",
    ".devcontainer.json",
    ".devcontainer/*/devcontainer.json",
)
_COMPOSE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")


def mention_unused_environment(options: RunOptions) -> None:
    """Name the option that would use such a file. The file itself is not opened."""
    if options.compose or options.devcontainer:
        return
    folder = Path(options.workspace or ".").expanduser()
    with suppress(OSError):
        choices = [
            *(["--devcontainer", str(path)] for path in _first(folder, _DEVCONTAINERS)),
            *(["--compose", str(path), "--service", "NAME"] for path in _first(folder, _COMPOSE_FILES)),
        ]
        if not choices:
            return
        key = repr((folder.resolve(), [choice[0] for choice in choices])).encode()
        marker = state_folder() / "hints" / hashlib.sha256(key).hexdigest()[:16]
        marker.parent.mkdir(exist_ok=True)
        marker.touch(exist_ok=False)
        how = " or ".join(map(shlex.join, choices))
        terminal.note(f"This project describes an environment, which is not in use. To use it: {how}")


def _first(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [path for pattern in patterns for path in sorted(folder.glob(pattern))][:1]
