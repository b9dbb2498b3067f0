"""Checks the files that Compose's tool would read by itself, before it runs.

The tool inlines what `include`, `extends`, `env_file` and `label_file` name, and its output no longer says
where that came from. Paths that it only passes on, such as binds, are checked in its output.
"""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from harness.sandbox.compose.project import Project, trust_option
from harness.sandbox.compose.source import Compose, ComposeError

_Bases = tuple[Path, ...]
"""Where a relative path starts, and then where some versions of the tool would start it."""


class _Loader(yaml.SafeLoader):
    """Also reads the tags that Compose adds to YAML."""

    def construct_untagged(self, node: yaml.Node) -> object:
        if isinstance(node, yaml.MappingNode):
            return self.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        return None if node.value in ("", "null", "~") else node.value

    yaml_constructors = yaml.SafeLoader.yaml_constructors | dict.fromkeys(
        # The tool reads a bare "=" as text, and the bytes of a binary key as its name.
        ("!reset", "!override", "tag:yaml.org,2002:value"),
        construct_untagged,
    )
    del yaml_constructors["tag:yaml.org,2002:binary"]


def check_references(compose: Compose, project: Project) -> None:
    """Raise ComposeError if the tool would read a file outside the project. No such file is opened."""
    checker = _Checker(project)
    bases = (project.directory,)
    if project.root and os.path.lexists(project.directory / ".env"):
        checker.locate(".env", ".env", bases)
    for file in compose.files:
        if os.path.islink(file):
            checker.locate("The Compose file", file, bases)
        checker.check_file(Path(file), bases)
    for document in compose.documents or ():
        checker.check_document(document, bases)


class _Checker:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._seen: set[tuple[Path, frozenset[Path]]] = set()

    def check_file(self, file: Path, bases: _Bases) -> None:
        if (visit := (file, frozenset(bases))) in self._seen:
            return
        self._seen.add(visit)
        try:
            with file.open("rb") as content:
                documents = list(yaml.load_all(content, _Loader))
        except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
            raise ComposeError(f"Cannot read the Compose file {file}: {error}") from None
        for document in documents:
            self.check_document(_mapping(document), (*bases, file.parent))

    def check_document(self, document: Mapping[str, Any], bases: _Bases) -> None:
        for entry in _each(document.get("include")):
            self._check_include(entry if isinstance(entry, Mapping) else {"path": entry}, bases)
        for name, body in _mapping(document.get("services")).items():
            service = _mapping(body)
            for key in ("env_file", "label_file"):
                for entry in _each(service.get(key)):
                    path = entry.get("path") if isinstance(entry, Mapping) else entry
                    self.locate(f"services.{name}.{key}", path, bases)
            for path in _each(_mapping(service.get("extends")).get("file")):
                for file in self._compose_files(f"services.{name}.extends.file", path, bases):
                    self.check_file(file, (file.parent, *bases))

    def locate(self, key: str, path: object, bases: _Bases) -> list[Path]:
        """Return the existing things that a path may mean. Raises ComposeError if one is outside."""
        if not isinstance(path, str) or "$" in path or "\0" in path:
            raise _refusal(f"{key} must be a plain path with no variable in it, so that it can be checked")
        meanings = [base / path for base in dict.fromkeys(bases)]
        existing = [p for p in meanings if os.path.lexists(p) or os.path.lexists(os.path.normpath(p))]
        if path.startswith("~") or not all(map(self._project.holds, (meanings[0], *existing))):
            raise _refusal(f"{key} names {path!r}, which is outside the project ({self._project.root})")
        return [Path(os.path.normpath(each)) for each in existing]

    def _check_include(self, entry: Mapping[str, Any], bases: _Bases) -> None:
        files = [
            file for path in _each(entry.get("path")) for file in self._compose_files("include", path, bases)
        ]
        for path in _each(entry.get("env_file")):
            self.locate("include.env_file", path, bases)
        directories = [
            directory
            for path in _each(entry.get("project_directory"))
            for directory in self.locate("include.project_directory", path, bases)
        ] or [file.parent for file in files]
        for directory in directories:
            self.locate("The .env of an include", ".env", (directory,))
        for file in files:
            self.check_file(file, (*directories, *bases))

    def _compose_files(self, key: str, path: object, bases: _Bases) -> list[Path]:
        files = [each for each in self.locate(key, path, bases) if each.is_file()]
        # The tool fetches whatever looks like the address of a repository, even if a file has that name.
        if not files or ":" in str(path) or str(path).startswith("github.com/"):
            raise ComposeError(f"{key} names {path!r}, which is not a file of the project.")
        return files


def _refusal(problem: str) -> ComposeError:
    return ComposeError(f"{problem}. If you trust the Compose file, allow that with {trust_option()}.")


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _each(value: object) -> Iterator[Any]:
    return iter(value if isinstance(value, list | tuple) else () if value is None else (value,))
