"""Chooses the files that one apply writes: filters the diff by path, and adds extras on request.

Extras are stored files that are not in the diff: git-ignored ones, and "late" ones, which the check or a
background job wrote after the agent's work was saved.
"""

import os
from collections.abc import Sequence

from harness.errors import UsageError
from harness.workspace.apply.folder import digest_of_entry
from harness.workspace.apply.pending import PendingChanges
from harness.workspace.select import rules
from harness.workspace.store.details import LeftBehind
from harness.workspace.store.objects import TreeChange, TreeEntry

Paths = Sequence[str | os.PathLike[str]]


def stored_extras(pending: PendingChanges, patterns: Sequence[str]) -> dict[bytes, TreeEntry]:
    """The stored files outside the diff that match the patterns. Raises UsageError if one matches none."""
    if not patterns:
        return {}
    stored = _stored(pending)
    chosen: dict[bytes, TreeEntry] = {}
    for pattern in patterns:
        if not (found := {path: stored[path] for path in stored if _matches(os.fsencode(pattern), path)}):
            raise UsageError(f"No stored ignored or late file matches {pattern!r}. Nothing was applied.")
        chosen |= found
    return chosen


def still_left(pending: PendingChanges) -> list[LeftBehind]:
    """The sandbox's files outside the diff that the user still lacks."""
    details, applied = pending.details, pending.extras
    if not applied:
        return list(details.left_behind)
    stored = _stored(pending).items()
    waiting = {path for path, entry in stored if applied.get(os.fsdecode(path)) != digest_of_entry(entry)}
    waiting |= rules.folders_of(waiting)
    return [each for each in details.left_behind if not each.stored or _path_of(each) in waiting]


def with_extras(pending: PendingChanges, extras: dict[bytes, TreeEntry]) -> list[TreeChange]:
    """The pending changes with the extras. A late file may replace one of the checkpoint's."""
    by_path, files = {change.path: change for change in pending.changes}, pending.files
    for path, entry in extras.items():
        by_path[path] = TreeChange(path, by_path[path].old if path in by_path else files.get(path), entry)
    return sorted(by_path.values(), key=lambda change: change.path)


def only_under(changes: Sequence[TreeChange], root: str, paths: Paths) -> list[TreeChange]:
    """The changes at or under the paths. Raises UsageError for a path that has none."""
    wanted = {_from_root(root, os.fspath(path)) for path in paths}
    touched = {change.path for change in changes}
    if unmatched := wanted - touched - rules.folders_of(touched) - {b"."}:
        raise UsageError(f"No unapplied change is at {os.fsdecode(min(unmatched))!r}. Nothing was applied.")
    return [change for change in changes if b"." in wanted or rules.is_under(change.path, wanted)]


def _stored(pending: PendingChanges) -> dict[bytes, TreeEntry]:
    commits = filter(None, (pending.details.late, pending.details.ignored))
    return {path: entry for each in commits for path, entry in pending.repository.entries(each).items()}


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
    return any(rules.matches(pattern, step, is_file=step == path) for step in (path, *rules.parents(path)))
