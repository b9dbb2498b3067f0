"""Reads host files on the model's behalf. A project is somebody else's work, and so are its links."""

import codecs
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from harness.skills.skill import FileWarning
from harness.text import clean
from harness.workspace.select.rules import looks_secret


class UnusableFileError(Exception):
    """Why a file is passed over, in words that follow its path."""


@contextmanager
def warn_on_failure(path: Path, warnings: list[FileWarning]) -> Iterator[None]:
    """Turn trouble with one file into a warning, so that the rest still load."""
    try:
        yield
    except UnusableFileError as error:
        warnings.append(FileWarning(str(path), f"left out, as {error}."))
    except OSError as error:
        warnings.append(FileWarning(str(path), f"left out, as it cannot be read ({error.strerror})."))


def real_path(path: Path) -> Path:
    try:
        return Path(os.path.realpath(path, strict=True))
    except FileNotFoundError:
        raise UnusableFileError("it is a link to nothing" if path.is_symlink() else "it is gone") from None


def resolve_within(path: Path, roots: Sequence[Path]) -> Path:
    """Where a path really leads, provided that is inside one of the roots, and is no secret."""
    target = real_path(path)
    below = [target.relative_to(root).parts for root in roots if target.is_relative_to(root)]
    if not below:
        raise UnusableFileError(f"it leads outside {roots[0]}, to {target}")
    for name in min(below, key=len):
        if name.lower() == ".git" or looks_secret(os.fsencode(name)):
            raise UnusableFileError(f"{name} may hold secrets")
    return target


def read_text(path: Path, limit: int) -> tuple[str, bool]:
    """The text in a file's first `limit` bytes, cleaned, and whether that is all of it."""
    if not path.is_file():
        raise UnusableFileError("it is not a regular file")
    with path.open("rb") as file:
        data = file.read(limit + 1)
    whole = len(data) <= limit
    if b"\0" in data:
        raise UnusableFileError("it holds NUL bytes, like UTF-16 or a binary file; save it as UTF-8")
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(data[:limit], final=whole)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UnusableFileError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    return clean("\n".join(text.splitlines())), whole
