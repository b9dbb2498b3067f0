"""Tells whether a version of a file has an edit of the user's in it."""

from harness.workspace.apply.folder import Version
from harness.workspace.store.repository import Blobs, Entry


def share_held(before: Version | None, edited: Version | None, candidate: Version | None) -> float:
    """How much of the edit from `before` to `edited` is in `candidate`, from 0 to 1. None is no file.

    It goes by the lines that the edit added or, if it added none, by those that it removed.
    """
    if edited is None or candidate is None:
        return float(edited is candidate)
    if candidate.content == edited.content:
        return 1.0
    old, new, found = (lines_of(each.content) if each else set() for each in (before, edited, candidate))
    if added := new - old:
        return len(added & found) / len(added)
    return len(removed - found) / len(removed) if (removed := old - new) else 0.0


def lines_of(content: bytes) -> set[bytes]:
    """The distinct lines that are not blank, without their indentation."""
    return set(map(bytes.strip, content.splitlines())) - {b""}


def load_version(blobs: Blobs, entry: Entry | None) -> Version | None:
    return Version(entry.mode, blobs.read(entry.blob)) if entry else None
