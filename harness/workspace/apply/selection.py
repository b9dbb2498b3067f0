"""Chooses the files that one apply writes: filters the diff by path, and adds extras on request.

Extras are stored files that are not in the diff: git-ignored ones, and "late" ones, which the check or a
background job wrote after the agent's work was saved.
"""

import os
from collections.abc import Mapping, Sequence

from harness.errors import UsageError
from harness.workspace.apply.folder import digest_of_entry
from harness.workspace.select import rules
from harness.workspace.store.details import Details, LeftBehind
from harness.workspace.store.repository import Repository, TreeChange, TreeEntry


def stored_extras(
    repository: Repository, details: Details, patterns: Sequence[str]
) -> dict[bytes, TreeEntry]:
    """The stored files outside the diff that match the patterns. Raises UsageError if one matches none."""
    if not patterns:
        return {}
    stored = _stored(repository, details)
    chosen: dict[bytes, TreeEntry] = {}
    for pattern in patterns:
        if not (found := {path: stored[path] for path in stored if _matches(os.fsencode(pattern), path)}):
            raise UsageError(f"No stored ignored or late file matches {pattern!r}. Nothing was applied.")
        chosen |= found
    return chosen


def still_left(
    repository: Repository, details: Details, applied: Mapping[str, str | None]
) -> list[LeftBehind]:
    """The sandbox's files outside the diff that the user still lacks. `applied` maps paths to digests."""
    if not applied:
        return list(details.left_behind)
    stored = _stored(repository, details).items()
    waiting = {path for path, entry in stored if applied.get(os.fsdecode(path)) != digest_of_entry(entry)}
    waiting |= rules.folders_of(waiting)
    return [each for each in details.left_behind if not each.stored or _path_of(each) in waiting]


def with_extras(
    changes: Sequence[TreeChange], extras: dict[bytes, TreeEntry], files: dict[bytes, TreeEntry]
) -> list[TreeChange]:
    """Adds the extras to the changes. `files` are the checkpoint's, one of which a late file may replace."""
    by_path = {change.path: change for change in changes}
    for path, entry in extras.items():
        by_path[path] = TreeChange(path, by_path[path].old if path in by_path else files.get(path), entry)
    return sorted(by_path.values(), key=lambda change: change.path)


def only_under(
    changes: Sequence[TreeChange], root: str, paths: Sequence[str | os.PathLike[str]]
) -> list[TreeChange]:
    """The changes at or under the paths. Raises UsageError for a path that has none."""
    wanted = {_from_root(root, os.fspath(path)) for path in paths}
    touched = {change.path for change in changes}
    if unmatched := wanted - touched - rules.folders_of(touched) - {b"."}:
        raise UsageError(f"No unapplied change is at {os.fsdecode(min(unmatched))!r}. Nothing was applied.")
    return [change for change in changes if b"." in wanted or rules.is_under(change.path, wanted)]


def _stored(repository: Repository, details: Details) -> dict[bytes, TreeEntry]:
    late = repository.entries(details.late) if details.late else {}
    ignored = repository.entries(details.ignored) if details.ignored else {}
    return late | ignored


def _path_of(left: LeftBehind) -> bytes:
    return os.fsencode(left.path).rstrip(b"/")


def _from_root(root: str, path: str) -> bytes:
    """Links are followed only where the path would otherwise lie outside the folder."""
    location = os.path.join(root, path)
    parent, name = os.path.split(os.path.normpath(location))
    for candidate in (location, os.path.join(os.path.realpath(parent), name), os.path.realpath(location)):
        if path and (relative := os.path.relpath(candidate, root)).split("/")[0] != "..":
            return os.fsencode(relative)
    raise UsageError(f"{path!r} is not a path in {root}. Nothing was applied.")


def _matches(pattern: bytes, path: bytes) -> bool:
    return rules.matches(pattern, path, is_file=True) or any(
        rules.matches(pattern, parent) for parent in rules.parents(path)
    )
