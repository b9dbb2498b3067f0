"""Sorts a sandbox's files into work, ignored files to store, and the rest, within the limits. No I/O."""

import os
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from itertools import accumulate
from operator import itemgetter

from harness.workspace.select import rules
from harness.workspace.store.details import LeftBehind, LeftBehindReason
from harness.workspace.store.signatures import Listing, Signature

MAX_IGNORED_FILES = 5000
MAX_IGNORED_BYTES = 64 << 20
_LARGE_BYTES = 16 << 20
_MOST_NAMED_IN_A_FOLDER = 10
_MOST_NAMED = 1000


@dataclass
class Selection:
    """What one checkpoint makes of a listing."""

    work: dict[bytes, Signature]
    """The files that belong in the diff, and can be stored."""
    ignored: dict[bytes, Signature]
    """The new ignored files that fit the budget."""
    left: dict[bytes, LeftBehindReason]
    """All that is new or changed and is not in `work`. A folder's path ends with a slash."""
    git_folders: list[bytes] = field(default_factory=list)

    @property
    def unstorable(self) -> set[bytes]:
        """Work that cannot be stored, and so keeps its last stored version."""
        reasons = ("too large", "no room", "unreadable", "unsupported")
        return {path for path, reason in self.left.items() if reason in reasons}

    def leave(self, paths: Iterable[bytes], reason: LeftBehindReason) -> None:
        """Takes these paths out of what will be stored, and records why."""
        for path in list(paths):
            self.work.pop(path, None)
            self.ignored.pop(path, None)
            self.left[path] = reason

    def fit_ignored(self) -> None:
        """Keeps the smallest ignored files that the budget allows."""
        self.leave(self.ignored.keys() - smallest(self.ignored), "over budget")

    def fit_work(self, stored: Listing) -> None:
        """Leaves out changes until the workspace is within its limits: large files, then crowded folders."""
        if _fits(self.work):
            return
        changed = {path for path, signature in self.work.items() if stored.get(path) != signature}
        self.leave((path for path in changed if self.work[path][1] > _LARGE_BYTES), "too large")
        new_by_folder = defaultdict(list)
        for path in (changed & self.work.keys()) - stored.keys():
            new_by_folder[path.partition(b"/")[0]].append(path)
        for paths in sorted(new_by_folder.values(), key=len, reverse=True):
            if _fits(self.work):
                break
            self.leave(paths, "too large")

    def fit_disk(self, changed: Set[bytes], changed_ignored: Set[bytes], room: int) -> None:
        """Leaves out the changed files that the host has no room for: ignored ones, then the largest."""
        work = {path: self.work[path] for path in changed}
        ignored = {path: self.ignored[path] for path in changed_ignored}
        self.leave(work.keys() - smallest(work, room), "no room")
        room -= sum(signature[1] for signature in work.values())
        self.leave(ignored.keys() - smallest(ignored, room), "over budget")


def summarise(left: Mapping[bytes, LeftBehindReason], work_folders: Set[bytes]) -> list[LeftBehind]:
    """Names what is left behind. A folder that holds no work, and many such files, stands for them."""
    by_reason: dict[LeftBehindReason, dict[bytes, list[bytes]]] = defaultdict(lambda: defaultdict(list))
    for path, reason in left.items():
        folder = next((parent + b"/" for parent in rules.parents(path) if parent not in work_folders), path)
        by_reason[reason][folder].append(path)
    named = []
    for reason, groups in by_reason.items():
        names = set()
        for folder, paths in groups.items():
            names.update([folder] if len(paths) > _MOST_NAMED_IN_A_FOLDER else paths)
        if len(names) > _MOST_NAMED:
            names = {b"".join(name.partition(b"/")[:2]) for name in names}
        named += [LeftBehind(os.fsdecode(name), reason) for name in names]
    # A lone source file among a thousand object files comes first, so that a short list still shows it.
    kinds = Counter(_kind(each.path) for each in named)
    return sorted(named, key=lambda each: (kinds[_kind(each.path)] > _MOST_NAMED_IN_A_FOLDER, each))


def smallest(files: Listing, most_bytes: int | None = None) -> list[bytes]:
    """The smallest files that fit in so many bytes, or else in the budget for ignored files."""
    ascending = sorted(files, key=lambda path: (files[path][1], path))
    if most_bytes is None:
        ascending, most_bytes = ascending[:MAX_IGNORED_FILES], MAX_IGNORED_BYTES
    return ascending[: bisect_right(list(accumulate(files[path][1] for path in ascending)), most_bytes)]


def _kind(path: str) -> str:
    return os.path.splitext(path)[1] or os.path.basename(path.rstrip("/"))


def _fits(files: Listing) -> bool:
    return len(files) <= rules.MAX_FILES and sum(map(itemgetter(1), files.values())) <= rules.MAX_TOTAL_BYTES
