"""Reads and merges kubeconfig files by kubectl's rules."""

import base64
import os
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml


class KubeconfigError(Exception):
    """A kubeconfig, or something that it names, cannot be used. The message quotes no secret."""


@dataclass(frozen=True, slots=True)
class KubeconfigEntry:
    """The settings of one cluster, user or context, and the file that they came from."""

    name: str
    file: Path
    settings: dict[str, Any] = field(repr=False)

    def get(self, key: str) -> Any:
        """A setting's value, or None."""
        return self.settings.get(key)

    def path(self, path: str) -> Path:
        """Resolve a path against the kubeconfig's directory, and never against the current one."""
        return self.file.parent / path

    def content(self, key: str) -> bytes | None:
        """The bytes of a setting that is given inline as KEY-data, or in the file that KEY names."""
        if data := self.get(f"{key}-data"):
            return base64.b64decode(data)
        return self.path(self.get(key)).read_bytes() if self.get(key) else None


@dataclass(frozen=True, slots=True)
class Kubeconfig:
    """What one context selects."""

    cluster: KubeconfigEntry
    user: KubeconfigEntry
    namespace: str


def read_files(paths: Sequence[Path]) -> dict[Path, dict[str, Any]]:
    """Parse kubeconfig files, passing over those that are missing or empty."""
    found = {}
    for path in filter(Path.is_file, paths):
        try:
            # Like kubectl, libyaml takes JSON that is indented with tabs.
            content = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except yaml.YAMLError as error:
            # The error's own text quotes the line, and so perhaps a token.
            mark = getattr(error, "problem_mark", None)
            raise KubeconfigError(f"{f'line {mark.line + 1}' if mark else 'it'} is not valid YAML") from None
        if content:
            found[path] = content
    return found


def write_file(path: Path, content: dict[str, Any]) -> None:
    """Replace a kubeconfig in one step, keeping its mode. As with kubectl, its comments are lost."""
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, "config")
        draft.write_text(yaml.safe_dump(content, sort_keys=False))
        shutil.copymode(path, draft)
        draft.replace(path)


def select(files: dict[Path, dict[str, Any]], context: str | None) -> Kubeconfig:
    """Follow a context, by default the current one. Of several files, the first to set a thing wins."""
    current = (content.get("current-context") for content in files.values())
    if not (name := context or next(filter(None, current), None)):
        raise KubeconfigError("it has no current context")
    chosen = section(files, "context", name)
    user = (
        section(files, "user", chosen.get("user"))
        if chosen.get("user")
        else KubeconfigEntry("", chosen.file, {})
    )
    cluster = section(files, "cluster", chosen.get("cluster"))
    return Kubeconfig(cluster, user, chosen.get("namespace") or "default")


def section(files: dict[Path, dict[str, Any]], kind: str, name: str) -> KubeconfigEntry:
    """Find a "cluster", "user" or "context" by its name. Its settings are part of `files`, not a copy."""
    for path, content in files.items():
        for entry in content.get(f"{kind}s") or ():
            if entry.get("name") == name:
                return KubeconfigEntry(name, path, entry.get(kind) or {})
    raise KubeconfigError(f"it has no {kind} with the name {name}")


def split_paths(paths: str) -> tuple[Path, ...]:
    """The absolute paths in a list such as KUBECONFIG holds."""
    return tuple(Path(path).expanduser().absolute() for path in paths.split(os.pathsep) if path)
