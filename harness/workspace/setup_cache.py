"""Names the images that setup commands leave, and remembers which project files each command edited."""

import fcntl
import hashlib
import os
import re
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from pathlib import Path

import anyio

from harness.home import state_folder
from harness.sandbox import SandboxSpec
from harness.workspace.git import records
from harness.workspace.layout import read_file, replace_file
from harness.workspace.survey import Survey
from harness.workspace.ticks import signature_of

_REPOSITORY = "farhand-setup:"
_LOCK_FILE = (
    rb"(?s)(.*/)?(.*[.-]lock(b|file|\.json|\.ya?ml|\.toml)?|pylock.*\.toml|.*(requirements|constraints).*\.(txt|in)"
    rb"|pyproject\.toml|setup\.(py|cfg)|Pipfile|environment\.ya?ml|pixi\.toml|package\.json"
    rb"|npm-shrinkwrap\.json|pnpm-workspace\.yaml|Cargo\.toml|go\.(mod|sum|work)|Gemfile|.*\.gemspec"
    rb"|composer\.json|pom\.xml|.*\.gradle(\.kts)?|libs\.versions\.toml|mix\.exs|.*\.csproj"
    rb"|Package\.resolved|pubspec\.yaml|\.tool-versions|\.python-version|\.nvmrc)"
)


class Recipe:
    """All that decides what a setup command makes. It reads files, so it blocks."""

    def __init__(self, sandbox: SandboxSpec, found: Survey, command: str) -> None:
        self._found = found
        self._source = os.fsencode(found.spec.source or "") if found.spec.from_host else b""
        # A script that the command names counts like a lock file.
        words = {os.path.normpath(word) for word in re.findall(rb"[^\s;&|<>()='\"]+", os.fsencode(command))}
        inputs = self._versions(p for p in found.files if p in words or re.fullmatch(_LOCK_FILE, p))
        settings = (sandbox.workdir, sandbox.user, sorted(sandbox.env), found.spec.include)
        self._digest = _digest(command, self._source, settings, inputs)
        self._key = _digest(self._digest, sandbox.image)

    @asynccontextmanager
    async def taking_turns(self) -> AsyncIterator[None]:
        """Polls, since a thread that waited for each session of a batch would use up the pool."""
        with _record(f"{self._key}.lock").open("w") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    await anyio.sleep(0.05)
            yield

    def cached_name(self, base_id: str | None) -> str | None:
        """The image that was made from the project as it is now, if one ever was."""
        name = self._name(base_id, records(read_file(_record(self._key))))
        return name if edited_by_setup(name) is not None else None

    def new_name(self, base_id: str | None, edited: set[bytes]) -> str:
        """The image holds the files that the command edited, so from now on they count like lock files."""
        name = self._name(base_id, edited)
        for key in (name.removeprefix(_REPOSITORY), self._key):
            replace_file(_record(key), b"".join(path + b"\0" for path in edited), durable=True)
        return name

    def _name(self, base_id: str | None, edited: Iterable[bytes]) -> str:
        return _REPOSITORY + _digest(self._digest, base_id, self._versions(edited))

    def _versions(self, paths: Iterable[bytes]) -> dict[bytes, object]:
        return {path: self._version(path) for path in sorted(paths)}

    def _version(self, path: bytes) -> object:
        location, surveyed = self._source + b"/" + path, self._found.files.get(path)
        # What has changed since the survey is not what the command saw.
        if not os.path.isfile(location) or signature_of(os.lstat(location)) != surveyed:
            return surveyed
        with open(location, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


def edited_by_setup(image: str | None) -> set[bytes] | None:
    """The project's files that a setup image has its own version of, or lacks. None for any other image."""
    if not image or not image.startswith(_REPOSITORY):
        return None
    record = _record(image.removeprefix(_REPOSITORY))
    return set(records(record.read_bytes())) if record.exists() else None


def _record(name: str) -> Path:
    folder = state_folder() / "setups"
    folder.mkdir(exist_ok=True)
    return folder / name


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
