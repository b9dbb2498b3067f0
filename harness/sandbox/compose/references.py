"""Checks the files that Compose's tool would read by itself, before it runs.

The tool inlines what `include`, `extends`, `env_file` and `label_file` name, and its output no longer says
where that came from. Paths that it only passes on, such as binds, are checked in its output.
"""

import json
import os
from itertools import combinations
from pathlib import Path

import yaml

from harness.sandbox.compose.outline import Outline, read_outlines
from harness.sandbox.compose.project import Project, trust_option
from harness.sandbox.compose.source import Compose, ComposeError

_Bases = tuple[Path, ...]
"""Where a relative path starts, and then where some versions of the tool would start it."""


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
        checker.check_document(read_outlines(json.dumps(document, ensure_ascii=False))[0], bases)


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
                documents = read_outlines(content)
        except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
            raise ComposeError(f"Cannot read the Compose file {file}: {error}") from None
        for document in documents:
            self.check_document(document, (*bases, file.parent))

    def check_document(self, document: Outline, bases: _Bases) -> None:
        for entry in document.each("include"):
            self._check_include(entry, bases)
        for services in document.each("services"):
            for name in services.fields:
                for service in services.each(name):
                    self._check_service(f"services.{name}", service, bases)

    def locate(self, key: str, path: str, bases: _Bases) -> list[Path]:
        """Return the existing things that a path may mean. Raises ComposeError if one is outside."""
        if "$" in path or "\0" in path:
            raise _refusal(f"{key} must be a plain path with no variable in it, so that it can be checked")
        meanings = [base / path for base in dict.fromkeys(bases)]
        existing = [p for p in meanings if os.path.lexists(p) or os.path.lexists(os.path.normpath(p))]
        if path.startswith("~") or not all(map(self._project.holds, (meanings[0], *existing))):
            raise _refusal(f"{key} names {path!r}, which is {self._project.outside}")
        return [Path(os.path.normpath(each)) for each in existing]

    def _check_service(self, name: str, service: Outline, bases: _Bases) -> None:
        for key in ("env_file", "label_file"):
            for entry in service.each(key):
                for path in _paths(entry):
                    self.locate(f"{name}.{key}", path, bases)
        for extends in service.each("extends"):
            for path in extends.texts("file"):
                for file in self._compose_files(f"{name}.extends.file", path, bases):
                    self.check_file(file, (file.parent, *bases))

    def _check_include(self, entry: Outline, bases: _Bases) -> None:
        # In an include within an include, the tool starts these from a directory that it has mislaid.
        steps = (os.path.relpath(*pair) for pair in combinations(dict.fromkeys(bases), 2))
        wider = (*bases, *(self._project.directory / step for step in steps))
        for path in entry.texts("env_file"):
            self.locate("include.env_file", path, wider)
        files = [file for path in _paths(entry) for file in self._compose_files("include", path, bases)]
        directories = [
            directory
            for path in entry.texts("project_directory")
            for directory in self.locate("include.project_directory", path, wider)
        ]
        directories += [file.parent for file in files]
        for directory in directories:
            self.locate("The .env of an include", ".env", (directory,))
        for file in files:
            self.check_file(file, (*directories, *bases))

    def _compose_files(self, key: str, path: str, bases: _Bases) -> list[Path]:
        files = [each for each in self.locate(key, path, bases) if each.is_file()]
        # The tool fetches whatever looks like the address of a repository, even if a file has that name.
        if not files or ":" in path or path.startswith("github.com/"):
            raise ComposeError(f"{key} names {path!r}, which is not a file of the project.")
        return files


def _refusal(problem: str) -> ComposeError:
    return ComposeError(f"{problem}. If you trust the Compose file, allow that with {trust_option()}.")


def _paths(entry: Outline) -> list[str]:
    """The paths of an entry in its short or its long form."""
    return entry.texts("path") if entry.text is None else [entry.text]
